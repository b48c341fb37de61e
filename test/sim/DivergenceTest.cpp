// A run that blows up stops, and its next start goes back to where it was healthy.
#include "runtime/checkpoint/SavedRun.h"
#include "test/sim/TwoClouds.h"

namespace neb::sim {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class Divergence : public TwoClouds {
protected:
  void expectAllToFail(const std::string &message) {
    for (CloudId cloud : {home, away}) {
      EXPECT_THAT(failureOf(cloud).message, HasSubstr(message));
      EXPECT_EQ(failureOf(cloud).status, ExitStatus::Failure);
      EXPECT_FALSE(std::filesystem::exists(job.runFolder(cloud) / "summary.json"));
    }
  }

  /// Both the clouds and whoever reads their folders must choose that step.
  void expectWayBackTo(int64_t step) {
    Result<CommonCheckpoint> found =
        SavedRun(std::array{job.runFolder(home), job.runFolder(away)}).choose({});
    EXPECT_EQ(found ? found->progress.step : 0, step);
    world.startAll();
    int updates = 0;
    countUpdates(home, updates);
    finish();
    EXPECT_EQ(updates, job.settings.steps - step);
    expectCorrectResults(job);
  }
};

TEST_F(Divergence, StopsEveryCloudAndNamesTheStep) {
  world.startAll();
  world.device(home).poisonedUpdate = 8;
  expectAllToFail("step 8: the loss is not finite");
  EXPECT_THAT(checkpointsOf(home), ElementsAre(4));
  EXPECT_EQ(world.stepsRecorded(home), 7);
  expectWayBackTo(4);
}

TEST_F(Divergence, KeepsTheLastHealthyCheckpointWhileFiniteOnesFollow) {
  job.settings = {.steps = 30, .checkpointEvery = 4, .keepCheckpoints = 1, .mirrorEvery = 4};
  job.mirror(away, home);
  world.startAll();
  world.device(home).inflatedUpdate = 12;
  world.device(home).poisonedUpdate = 27;
  expectAllToFail("step 27: the loss is not finite");
  EXPECT_EQ(checkpointsOf(away).front(), 8);
  expectWayBackTo(8);
  EXPECT_THAT(checkpointsOf(away), ElementsAre(30));
}

TEST_F(Divergence, GoesBackToTheInitialWeightsIfNoCheckpointWasHealthy) {
  job.settings.checkpointEvery = 1;
  world.startAll();
  world.device(home).inflatedUpdate = 2;
  world.device(home).poisonedUpdate = 7;
  expectAllToFail("step 7: the loss is not finite");
  expectWayBackTo(0);
}

TEST_F(Divergence, ALastUpdateThatOverflowsIsNotSaved) {
  world.startAll();
  world.device(away).overflowingUpdate = 12;
  expectAllToFail("step 12: \"weight\" has overflowed");
  EXPECT_THAT(checkpointsOf(away), ElementsAre(4, 8));
  expectWayBackTo(8);
}

TEST_F(Divergence, AStopDoesNotSaveWhatHasOverflowed) {
  job.settings.checkpointEvery = 0;
  world.stageTime = Seconds(0.01);
  runToStep(2);
  HashDevice &device = world.device(away);
  device.onRun = [&](const proto::Stage &) { device.overflowingUpdate = device.updates + 1; };
  world.runToEnd(Seconds(0.5));
  world.terminate(away);
  EXPECT_THAT(failureOf(away).message, HasSubstr("has overflowed"));
  EXPECT_THAT(checkpointsOf(away), IsEmpty());
}

TEST_F(Divergence, ARunDoesNotFinishWithARuinedLoss) {
  world.startAll();
  world.device(home).inflatedUpdate = 8;
  expectAllToFail("step 12: the loss has risen from");
  expectWayBackTo(4);
}

} // namespace
} // namespace neb::sim
