// Jobs with more than one source of rows: several data sets, paired ones, and clouds that only
// send.
#include "test/sim/Oracle.h"
#include "test/sim/Simulator.h"

#include <gmock/gmock.h>

namespace neb::sim {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

void finish(Simulator &world) {
  world.startAll();
  ASSERT_TRUE(world.runToEnd());
  for (const std::optional<Status> &exit : world.exits)
    ASSERT_TRUE(*exit) << exit->error().message;
}

void runToStep(Simulator &world, int64_t step) {
  ASSERT_TRUE(world.runUntil([&] { return world.stepsRecorded(0) >= step; }));
}

TEST(DataSets, OfOneCloudLieInFoldersOfTheirOwn) {
  ToyJob job(/*seed=*/1, /*cloudCount=*/2, Shape::SeveralDataSets);
  EXPECT_TRUE(fs::exists(job.dataFolder() / "set0/train.safetensors"));
  EXPECT_TRUE(fs::exists(job.dataFolder() / "set2/train.safetensors"));
  Simulator world(job, /*seed=*/1);
  finish(world);
  expectCorrectResults(job);
}

TEST(DataSets, ArePairedAcrossCloudsThoughOneTrainsNothing) {
  for (uint64_t seed : {0, 1, 2}) {
    ToyJob job(seed, /*cloudCount=*/2, Shape::Paired);
    ASSERT_NE(job.bundles[0].further_data(0).owner(), job.owner());
    Simulator world(job, seed);
    finish(world);
    expectCorrectResults(job);
  }
}

/// When cloud 0 is the slower, and when the senders are.
TEST(Streams, NeverWaitARoundTrip) {
  auto secondsForSteps = [](int cloudCount, bool isSlowed) {
    ToyJob job(/*seed=*/4, cloudCount, Shape::Streams);
    job.settings = {.steps = 70, .checkpointEvery = 20};
    for (proto::Link &link : *job.bundles[0].mutable_links()) {
      link.set_bits_per_second(isSlowed ? 1e6 : 0);
      link.set_rtt_seconds(isSlowed ? 0.1 : 0);
    }
    Simulator world(job, /*seed=*/1);
    world.stageTime = Seconds(0.02);
    world.startAll();
    runToStep(world, 10);
    Seconds start = world.now();
    runToStep(world, 60);
    return world.now() - start;
  };
  for (int cloudCount : {2, 4, 8})
    EXPECT_GT(secondsForSteps(cloudCount, false) / secondsForSteps(cloudCount, true), 0.95);
}

class StreamTest : public testing::Test {
protected:
  StreamTest() { job.settings = {.steps = 60, .checkpointEvery = 20}; }

  /// Stops a sender just after a checkpoint that all hold, so that its folder tells what it gave.
  void loseSenderAfterStep20(const std::function<void()> &fault) {
    job.allowAway(1, Seconds(15));
    world.startAll();
    ASSERT_TRUE(world.runUntil([&] {
      return readFile(job.runFolder(0) / "run.json").value_or("").find("\"common_step\": 20") !=
             std::string::npos;
    }));
    ASSERT_LT(world.stepsRecorded(1), 40);
    fault();
  }

  ToyJob job{/*seed=*/4, /*cloudCount=*/3, Shape::Streams};
  Simulator world{job, /*seed=*/1};
};

TEST_F(StreamTest, EachCloudRecordsItsOwnLoss) {
  finish(world);
  expectCorrectResults(job);
  for (CloudId cloud : {0, 1, 2})
    EXPECT_THAT(must(readFile(job.runFolder(cloud) / "metrics.jsonl")),
                HasSubstr(fmt::format("\"loss.cloud{}\":", cloud)));
}

TEST(Streams, RunAheadByABoundedQueue) {
  ToyJob job(/*seed=*/4, /*cloudCount=*/2, Shape::Streams);
  job.settings = {.steps = 200};
  Simulator world(job, /*seed=*/1);
  world.startAll();
  runToStep(world, 5);
  world.cut(0, Seconds(100));
  EXPECT_FALSE(world.runToEnd(Seconds(90)));
  // Credit is for 32 tasks here, and a step has at least three.
  EXPECT_THAT(world.stepsRecorded(1) - world.stepsRecorded(0),
              testing::AllOf(testing::Ge(2), testing::Le(11)));
  finish(world);
  expectCorrectResults(job);
}

TEST_F(StreamTest, OthersTrainOnWithoutASenderAndLoseNothingWhenItIsBack) {
  loseSenderAfterStep20([&] { world.kill(1); });
  runToStep(world, 45);
  int64_t updates = world.stepsRecorded(0);
  world.device(0).onRun = [&](const proto::Stage &stage) {
    updates += stage.phase() == kApplyPhase;
  };
  finish(world);
  EXPECT_EQ(updates, 60);
  std::vector<int64_t> steps = readSteps(job, 1);
  EXPECT_EQ(steps[19], 20);
  EXPECT_GT(steps[20], 45);
  EXPECT_EQ(steps.back(), 60);
  expectCorrectResults(job);
}

TEST_F(StreamTest, ASenderRejoinsAfterAPartition) {
  job.settings.steps = 400;
  loseSenderAfterStep20([&] { world.cut(0, Seconds(40)); });
  finish(world);
  EXPECT_LT(world.stepsRecorded(1), 390);
  EXPECT_EQ(readSteps(job, 1).back(), 400);
  expectCorrectResults(job);
}

TEST_F(StreamTest, TheRunStartsAndEndsWithoutASender) {
  job.allowAway(1, Seconds(15));
  world.start(0);
  world.start(2);
  ASSERT_TRUE(world.runToEnd(Seconds(300)));
  EXPECT_TRUE(*world.exits[0] && *world.exits[2]);
  expectCorrectResults(job);
}

TEST_F(StreamTest, ABriefOutageIsWaitedOut) {
  loseSenderAfterStep20([&] { world.cut(0, Seconds(5)); });
  finish(world);
  EXPECT_EQ(world.stepsRecorded(1), 60);
  expectCorrectResults(job);
}

TEST_F(StreamTest, AnEmptyFolderDoesNotStartTheSendersAfresh) {
  job.allowAway(2, Seconds(15));
  loseSenderAfterStep20([&] { world.runToEnd(Seconds(1)), world.kill(0); });
  fs::remove_all(job.runFolder(0));
  world.start(0);
  ASSERT_TRUE(world.runUntil([&] { return !world.isRunning(0); }));
  ASSERT_FALSE(*world.exits[0]);
  EXPECT_THAT(world.exits[0]->error().message, HasSubstr("this folder lacks that checkpoint"));
}

} // namespace
} // namespace neb::sim
