// What the engine promises, one case at a time, in the simulator.
#include "test/sim/Oracle.h"
#include "test/sim/Simulator.h"

#include <gmock/gmock.h>

namespace neb::sim {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

class EngineTest : public testing::Test {
protected:
  EngineTest() {
    job.settings = {.steps = 12, .lrSchedule = LrSchedule::Constant, .checkpointEvery = 4};
  }

  void finish() {
    world.startAll();
    ASSERT_TRUE(world.runToEnd());
    for (const std::optional<Status> &exit : world.exits)
      ASSERT_TRUE(*exit) << exit->error().message;
  }

  void runToStep(int64_t step) {
    world.startAll();
    while (world.stepsRecorded(home) < step) {
      ASSERT_LT(world.now(), Seconds(3600));
      world.runToEnd(Seconds(0.1));
    }
  }

  const Error &failureOf(CloudId cloud) {
    EXPECT_TRUE(world.runUntil([&] { return !world.isRunning(cloud); }));
    if (*world.exits[cloud])
      throw std::runtime_error("the cloud exited with success");
    return world.exits[cloud]->error();
  }

  std::vector<int64_t> checkpointsOf(CloudId cloud) {
    std::vector<int64_t> steps;
    for (Progress held :
         CheckpointStore(job.runFolder(cloud) / "checkpoints", job.bundles[cloud], cloud).list())
      steps.push_back(held.step);
    return steps;
  }

  /// Counts the updates that `cloud`'s present process applies.
  void countUpdates(CloudId cloud, int &count) {
    world.device(cloud).onRun = [&count](const proto::Stage &stage) {
      count += stage.phase() == kApplyPhase;
    };
  }

  ToyJob job{/*seed=*/3, /*cloudCount=*/2};
  Simulator world{job, /*seed=*/1};
  CloudId home = job.owner(), away = 1 - home;
};

TEST_F(EngineTest, KeepsTheNewestCheckpoints) {
  finish();
  expectCorrectResults(job);
  EXPECT_THAT(checkpointsOf(home), ElementsAre(8, 12));
  EXPECT_THAT(checkpointsOf(away), ElementsAre(8, 12));
}

TEST_F(EngineTest, KeepsAllCheckpointsOnRequest) {
  job.settings.keepCheckpoints = 0;
  finish();
  EXPECT_THAT(checkpointsOf(away), ElementsAre(4, 8, 12));
}

TEST_F(EngineTest, FinishedRunEndsAtOnceWithoutItsPeers) {
  finish();
  std::string summary = must(readFile(job.runFolder(home) / "summary.json"));
  world.start(home);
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

TEST_F(EngineTest, NonFiniteLossStopsEveryCloudAndNamesTheStep) {
  world.startAll();
  world.device(home).poisonedUpdate = 8;
  for (CloudId cloud : {home, away})
    EXPECT_THAT(failureOf(cloud).message, HasSubstr("step 8: the loss is not finite"));
  EXPECT_THAT(checkpointsOf(home), ElementsAre(4));
  EXPECT_EQ(world.stepsRecorded(home), 7);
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

TEST_F(EngineTest, DamagedMirrorIsNotReturned) {
  job.mirror(away, home);
  finish();
  fs::remove_all(job.runFolder(away));
  must(writeFile(job.runFolder(home) / fmt::format("mirrors/cloud{}/checkpoints/step-12", away) /
                     "weights.safetensors",
                 "bit rot"));
  job.settings.steps = 14;
  world.startAll();
  EXPECT_THAT(failureOf(away).message, HasSubstr("this folder lacks that checkpoint"));
  EXPECT_THAT(checkpointsOf(home), ElementsAre(8, 12));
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
  expectCorrectResults(job, /*mayLackPredictions=*/true);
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
