// What the engine promises, one case at a time, in the simulator.
#include "test/sim/TwoClouds.h"

namespace neb::sim {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

using EngineTest = TwoClouds;

TEST_F(EngineTest, KeepsTheNewestCheckpoints) {
  finish();
  expectCorrectResults(job);
  EXPECT_THAT(checkpointsOf(home), ElementsAre(8, 12));
  EXPECT_THAT(checkpointsOf(away), ElementsAre(8, 12));
}

TEST_F(EngineTest, ReportsWhatItAllocated) {
  size_t peak = 0;
  world.startAll();
  world.device(home).onRun = [&](const proto::Stage &) { peak = world.device(home).peakBytes; };
  finish();
  EXPECT_THAT(
      must(readFile(job.runFolder(home) / "summary.json")),
      HasSubstr(fmt::format("\"peak_tensor_bytes\": {{\n    \"cloud{}\": {}\n", home, peak)));
}

TEST_F(EngineTest, ACheckpointSaysWhatItsTensorsAre) {
  proto::Bundle &bundle = job.bundles[home];
  for (proto::Variable &variable : *bundle.mutable_variables())
    variable.set_model("m");
  bundle.mutable_variables(0)->set_role("lora_A");
  bundle.mutable_variables(0)->set_of("m/frozen");
  bundle.mutable_variables(2)->set_of("weight");
  finish();
  auto stateOf = [&](CloudId cloud) {
    std::string text = must(readFile(job.runFolder(cloud) / "checkpoints/step-12/state.json"));
    std::erase_if(text, [](char letter) { return letter == ' ' || letter == '\n'; });
    return text;
  };
  EXPECT_THAT(
      stateOf(home),
      HasSubstr(R"("tensors":[{"name":"weight","role":"lora_A","of":"m/frozen","model":"m"},)"
                R"({"name":"moment","of":"weight","model":"m"}])"));
  EXPECT_THAT(stateOf(away), HasSubstr(R"("tensors":[])"));
}

TEST_F(EngineTest, KeepsAllCheckpointsOnRequest) {
  job.settings.keepCheckpoints = 0;
  finish();
  EXPECT_THAT(checkpointsOf(away), ElementsAre(4, 8, 12));
}

TEST_F(EngineTest, FinishedRunEndsWithoutItsPeers) {
  finish();
  std::string summary = must(readFile(job.runFolder(home) / "summary.json"));
  world.start(home);
  EXPECT_TRUE(world.runToEnd(Seconds(6)));
  EXPECT_TRUE(world.exits[home] && *world.exits[home]);
  EXPECT_EQ(must(readFile(job.runFolder(home) / "summary.json")), summary);
}

TEST_F(EngineTest, FinishedRunGoesOnWhenStepsAreRaised) {
  job.settings.evalEvery = 6;
  finish();
  job.settings.steps = 17;
  finish();
  expectCorrectResults(job);
}

TEST_F(EngineTest, RefusesToGoBackToFewerSteps) {
  finish();
  job.settings.steps = 5;
  world.startAll();
  EXPECT_EQ(failureOf(home).status, ExitStatus::BadInput);
  EXPECT_THAT(failureOf(home).message, HasSubstr("reached step 12"));
  EXPECT_THAT(checkpointsOf(home), ElementsAre(8, 12));
}

TEST_F(EngineTest, StopSavesEverywhereAndEndsOnlyTheSignalledCloud) {
  job.settings.checkpointEvery = 0;
  runToStep(5);
  world.terminate(away);
  EXPECT_EQ(failureOf(away).status, ExitStatus::StoppedAndSaved);
  EXPECT_FALSE(world.runToEnd(Seconds(300)));
  int64_t step = world.stepsRecorded(away);
  EXPECT_THAT(checkpointsOf(away), ElementsAre(step));
  EXPECT_THAT(checkpointsOf(home), ElementsAre(step));

  int updates = 0;
  countUpdates(home, updates);
  finish();
  EXPECT_EQ(updates, job.settings.steps - step);
  expectCorrectResults(job);
}

TEST_F(EngineTest, StopEndsTheWaitForAMissingCloud) {
  runToStep(5);
  world.kill(away);
  world.terminate(home);
  EXPECT_EQ(failureOf(home).status, ExitStatus::StoppedAndSaved);
}

TEST_F(EngineTest, BrokenConnectionsCostNoStep) {
  int updates = 0;
  world.startAll();
  countUpdates(home, updates);
  for (int step : {1, 3, 6, 7}) {
    runToStep(step);
    world.cut(0, Seconds(step == 6 ? 60 : 0));
  }
  finish();
  EXPECT_EQ(updates, job.settings.steps);
  expectCorrectResults(job);
}

TEST_F(EngineTest, NamesTheCloudThatItGaveUpOn) {
  job.settings.peerTimeout = Seconds(100);
  runToStep(2);
  world.kill(away);
  EXPECT_FALSE(world.runToEnd(Seconds(99)));
  EXPECT_EQ(failureOf(home).status, ExitStatus::Failure);
  EXPECT_THAT(failureOf(home).message, HasSubstr(fmt::format("cloud \"cloud{}\"", away)));
}

TEST_F(EngineTest, TheWaitForAMissingCloudCountsAcrossStarts) {
  job.settings.peerTimeout = Seconds(1000);
  runToStep(5);
  world.kill(away);
  for (int start = 0; start < 3; ++start) {
    EXPECT_FALSE(world.runToEnd(Seconds(300)));
    start == 1 ? world.kill(home) : world.terminate(home);
    ASSERT_TRUE(world.runToEnd());
    world.start(home);
  }
  EXPECT_FALSE(world.runToEnd(Seconds(90)));
  EXPECT_TRUE(world.runToEnd(Seconds(30)));
  EXPECT_THAT(failureOf(home).message, HasSubstr("earlier starts included"));

  // Whoever starts it after that means it to wait anew.
  world.start(home);
  EXPECT_FALSE(world.runToEnd(Seconds(990)));
}

TEST_F(EngineTest, TrainingEndsTheCountOfEarlierWaits) {
  job.settings.peerTimeout = Seconds(1000);
  for (int step : {2, 5, 8}) {
    world.start(home);
    EXPECT_FALSE(world.runToEnd(Seconds(700)));
    world.terminate(home);
    EXPECT_EQ(failureOf(home).status, ExitStatus::StoppedAndSaved);
    runToStep(step);
    world.kill(home);
    world.kill(away);
  }
}

TEST_F(EngineTest, FallsBackFromADamagedCheckpoint) {
  job.settings.evalEvery = 4;
  finish();
  must(writeFile(job.runFolder(away) / "checkpoints/step-12/optimizer.safetensors", "bit rot"));
  job.settings.steps = 14;
  finish();
  expectCorrectResults(job);
  EXPECT_TRUE(fs::exists(job.runFolder(away) / "checkpoints/damaged-12"));
}

TEST_F(EngineTest, AnEmptyRunFolderDoesNotEraseTheOthers) {
  runToStep(10);
  world.kill(away);
  fs::rename(job.runFolder(away), job.folder / "elsewhere");
  world.start(away);
  EXPECT_EQ(failureOf(away).status, ExitStatus::BadInput);
  EXPECT_THAT(failureOf(away).message, HasSubstr("this folder lacks that checkpoint"));
  EXPECT_TRUE(world.isRunning(home));

  fs::remove_all(job.runFolder(away));
  fs::rename(job.folder / "elsewhere", job.runFolder(away));
  finish();
  expectCorrectResults(job);
}

TEST_F(EngineTest, MirrorBringsTheLastStepHome) {
  job.mirror(away, home);
  finish();
  for (const char *file : {"weights.safetensors", "optimizer.safetensors", "state.json"}) {
    fs::path relative = fs::path("checkpoints/step-12") / file;
    fs::path mirror = job.runFolder(home) / "mirrors" / fmt::format("cloud{}", away);
    EXPECT_EQ(must(readFile(mirror / relative)), must(readFile(job.runFolder(away) / relative)));
  }
}

TEST_F(EngineTest, MirrorReplacesALostDisk) {
  job.mirror(away, home);
  job.settings = {.steps = 100, .checkpointEvery = 2, .keepCheckpoints = 1, .mirrorEvery = 40};
  runToStep(70);
  EXPECT_EQ(checkpointsOf(home).front(), 40);
  world.kill(away);
  fs::remove_all(job.runFolder(away));
  int updates = 0;
  world.start(away);
  countUpdates(away, updates);
  finish();
  EXPECT_EQ(updates, 60);
  EXPECT_EQ(readResults(job).weights, computeAlone(job).weights);
  EXPECT_THAT(checkpointsOf(home), ElementsAre(100));
}

TEST_F(EngineTest, AFailingMirrorPinsFewCheckpoints) {
  job.mirror(away, home);
  job.settings = {.steps = 120, .checkpointEvery = 0, .keepCheckpoints = 1, .mirrorEvery = 2};
  runToStep(20);
  fs::path mirror = job.runFolder(home) / fmt::format("mirrors/cloud{}", away);
  fs::rename(mirror, job.folder / "elsewhere");
  must(writeFile(mirror, "a file in the folder's place"));
  runToStep(110);
  // The mirrored step, one under way, the newest that all hold, and those being saved.
  EXPECT_LE(checkpointsOf(home).size(), 5);
  EXPECT_LE(checkpointsOf(away).size(), 5);

  fs::remove(mirror);
  fs::rename(job.folder / "elsewhere", mirror);
  world.kill(away);
  fs::remove_all(job.runFolder(away));
  finish();
  EXPECT_EQ(readResults(job).weights, computeAlone(job).weights);
}

TEST_F(EngineTest, GoesForwardAgainOnceTheRightFolderIsBack) {
  job.mirror(away, home);
  job.settings = {.steps = 100, .checkpointEvery = 5, .evalEvery = 10, .mirrorEvery = 40};
  runToStep(73);
  world.kill(away);
  fs::rename(job.runFolder(away), job.folder / "right");
  world.start(away);
  ASSERT_TRUE(world.runUntil([&] { return world.stepsRecorded(home) == 48; }));
  EXPECT_TRUE(fs::exists(job.runFolder(home) / "shelved/checkpoints/step-70"));

  world.kill(away);
  fs::remove_all(job.runFolder(away));
  fs::rename(job.folder / "right", job.runFolder(away));
  int updates = 0;
  world.start(away);
  countUpdates(away, updates);
  finish();
  EXPECT_EQ(updates, 30);
  expectCorrectResults(job);
  EXPECT_FALSE(fs::exists(job.runFolder(home) / "shelved"));
}

TEST_F(EngineTest, FinishedRunTrainsAgainIfItsLastCheckpointsAreDeleted) {
  finish();
  for (CloudId cloud : {home, away})
    fs::remove_all(job.runFolder(cloud) / "checkpoints/step-12");
  finish();
  expectCorrectResults(job);
}

TEST_F(EngineTest, FinishedRunReopensForACloudThatHasLostItsLastCheckpoint) {
  finish();
  fs::remove_all(job.runFolder(away) / "checkpoints/step-12");
  finish();
  expectCorrectResults(job);

  must(writeFile(job.runFolder(away) / "checkpoints/step-12/weights.safetensors", "bit rot"));
  world.reopens = true;
  world.start(home);
  EXPECT_FALSE(world.runToEnd(Seconds(1000)));
  finish();
  expectCorrectResults(job);

  int updates = 0;
  world.startAll();
  countUpdates(home, updates);
  finish();
  EXPECT_EQ(updates, 0);
}

TEST_F(EngineTest, StopBringsTheMirrorUpToDate) {
  job.mirror(away, home);
  job.settings = {.steps = 100, .checkpointEvery = 5, .mirrorEvery = 40};
  for (auto [step, stopped] : {std::pair(7, away), {41, away}, {52, home}}) {
    runToStep(step);
    world.terminate(stopped);
    const Error &stop = failureOf(stopped);
    EXPECT_EQ(stop.status, ExitStatus::StoppedAndSaved);
    if (stopped == away)
      EXPECT_THAT(stop.message, HasSubstr("has a copy of this one's step"));
    world.kill(away);
    fs::remove_all(job.runFolder(away));
  }
  int64_t saved = world.stepsRecorded(home);
  int updates = 0;
  world.startAll();
  countUpdates(home, updates);
  finish();
  EXPECT_EQ(updates, job.settings.steps - saved);
  EXPECT_EQ(readResults(job).weights, computeAlone(job).weights);
  EXPECT_EQ(readResults(job).losses, computeAlone(job).losses);
}

TEST_F(EngineTest, StopSaysWhatIsOnOneMachineOnly) {
  runToStep(5);
  world.terminate(away);
  EXPECT_THAT(failureOf(away).message, HasSubstr("no other cloud has this one's checkpoints"));

  world.kill(home);
  job.mirror(away, home);
  must(createFolder(job.runFolder(home) / "mirrors"));
  must(writeFile(job.runFolder(home) / fmt::format("mirrors/cloud{}", away), "not a folder"));
  world.start(away);
  world.terminate(away);
  EXPECT_THAT(failureOf(away).message, HasSubstr("may be only there"));
}

TEST_F(EngineTest, StopDoesNotWaitForAMirrorThatFails) {
  job.mirror(away, home);
  job.settings = {.steps = 100, .checkpointEvery = 0, .mirrorEvery = 0};
  runToStep(5);
  must(writeFile(job.runFolder(home) / "mirrors", "a file in the folder's place"));
  Seconds before = world.now();
  world.terminate(away);
  EXPECT_THAT(failureOf(away).message, testing::ContainsRegex("is only there, .* is empty"));
  EXPECT_LT(world.now() - before, Seconds(30));
}

TEST_F(EngineTest, ADiskLostBeforeTheFirstMirrorCostsOnlyThoseSteps) {
  job.mirror(away, home);
  job.settings = {.steps = 30, .checkpointEvery = 4, .mirrorEvery = 40};
  runToStep(15);
  world.kill(away);
  fs::remove_all(job.runFolder(away));
  finish();
  expectCorrectResults(job);
}

TEST_F(EngineTest, AMistypedFolderBeforeTheFirstMirrorCostsNothing) {
  job.mirror(away, home);
  job.settings = {.steps = 60, .checkpointEvery = 10, .evalEvery = 10, .mirrorEvery = 100};
  runToStep(38);
  world.kill(away);
  fs::rename(job.runFolder(away), job.folder / "right");
  world.start(away);
  ASSERT_TRUE(world.runUntil([&] { return world.stepsRecorded(home) == 3; }));

  world.kill(away);
  fs::remove_all(job.runFolder(away));
  fs::rename(job.folder / "right", job.runFolder(away));
  int updates = 0;
  world.start(away);
  countUpdates(away, updates);
  finish();
  EXPECT_EQ(updates, 30);
  expectCorrectResults(job);
}

TEST_F(EngineTest, DamagedMirrorIsNotReturned) {
  job.mirror(away, home);
  finish();
  fs::remove_all(job.runFolder(away));
  must(writeFile(job.runFolder(home) / fmt::format("mirrors/cloud{}/checkpoints/step-12", away) /
                     "weights.safetensors",
                 "bit rot"));
  job.settings.steps = 14;
  int updates = 0;
  world.startAll();
  countUpdates(away, updates);
  ASSERT_TRUE(world.runUntil([&] { return updates == 1; }));
  EXPECT_TRUE(fs::exists(job.runFolder(home) / "shelved/checkpoints/step-12"));
  finish();
  EXPECT_EQ(updates, 14);
  expectCorrectResults(job);
}

TEST_F(EngineTest, DoesNotMixTwoRunsOfOnePlan) {
  finish();
  fs::rename(job.runFolder(away), job.folder / "first");
  fs::remove_all(job.runFolder(home));
  job.settings.learningRate *= 2;
  finish();
  fs::remove_all(job.runFolder(away));
  fs::rename(job.folder / "first", job.runFolder(away));
  job.settings.steps = 20;
  world.startAll();
  EXPECT_THAT(failureOf(home).message, HasSubstr("is another run's"));
}

TEST_F(EngineTest, WaitsOutAFullDiskToSaveTheLastStep) {
  runToStep(1);
  world.fillDisk(away, Seconds(400));
  EXPECT_FALSE(world.runToEnd(Seconds(390)));
  EXPECT_EQ(world.stepsRecorded(home), job.settings.steps);
  // Those that the other cloud failed to save do not pile up.
  EXPECT_THAT(checkpointsOf(home), ElementsAre(12));
  finish();
  expectCorrectResults(job);
}

TEST_F(EngineTest, RepeatsTheLastEvaluationIfAFullDiskCostItsPredictions) {
  runToStep(1);
  for (CloudId cloud : {home, away})
    world.fillDisk(cloud, Seconds(400));
  finish();
  expectCorrectResults(job);
}

TEST_F(EngineTest, NoticesDataThatChangesDuringTheRun) {
  runToStep(2);
  fs::path train = job.dataFolder() / "train.safetensors";
  fs::file_time_type later = fs::last_write_time(train) + std::chrono::seconds(1);
  fs::resize_file(train, fs::file_size(train) - 1);
  fs::last_write_time(train, later);
  EXPECT_THAT(failureOf(home).message, HasSubstr("not the file that the job was compiled for"));
}

TEST_F(EngineTest, AllocatesNothingInSteadyState) {
  job.settings.steps = 200;
  job.settings.evalEvery = 10;
  world.stageTime = Seconds(0.01);
  runToStep(50);
  size_t allocations = world.device(home).allocations;
  runToStep(190);
  EXPECT_EQ(world.device(home).allocations, allocations);
}

} // namespace
} // namespace neb::sim
