// A small job on two clouds in the simulator, for tests of one case each.
#pragma once

#include "test/sim/Oracle.h"
#include "test/sim/Simulator.h"

#include <gmock/gmock.h>

namespace neb::sim {

class TwoClouds : public testing::Test {
protected:
  TwoClouds() {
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

} // namespace neb::sim
