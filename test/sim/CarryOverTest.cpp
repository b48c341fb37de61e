// A run goes on under a new plan in its own folders. The toy job's clouds all call their weight
// "weight", as data-parallel ones do, so the result is right only if each gets its own.
#include "runtime/checkpoint/CarryOver.h"

#include "test/sim/TwoClouds.h"

namespace neb::sim {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

class CarryOver : public TwoClouds {
protected:
  void replan(const std::string &plan, const std::vector<fs::path> &from) {
    for (proto::Bundle &bundle : job.bundles)
      bundle.set_plan_hash(std::string(64, plan[0]));
    job.writeBundles();
    for (CloudId cloud : {home, away}) {
      fs::remove_all(job.bundleFolder(cloud) / "start");
      if (!from.empty())
        must(must(EarlierRun::open(from)).carryInto(job.bundleFolder(cloud)));
    }
  }

  void finishWithSteps(int64_t steps, int expectedUpdates) {
    job.settings.steps = steps;
    world.startAll();
    int updates = 0;
    countUpdates(home, updates);
    finish();
    EXPECT_EQ(updates, expectedUpdates);
  }

  void SetUp() override {
    job.settings.evalEvery = 4;
    replan("a", {});
  }

  std::vector<fs::path> both = {job.runFolder(0), job.runFolder(1)};
};

TEST_F(CarryOver, KeepsTheHistoryAndGivesEachCloudItsOwnState) {
  job.mirror(away, home);
  finish();
  replan("b", both);
  finishWithSteps(20, 8);
  expectCorrectResults(job);
  EXPECT_THAT(checkpointsOf(away), ElementsAre(16, 20));
  EXPECT_FALSE(fs::exists(job.runFolder(home) / "earlier-plans"));
}

TEST_F(CarryOver, GoesOnToAnyPlanWhenOnlyOneCloudHasMoved) {
  finish();
  for (const char *plan : {"b", "a", "b", "c"}) {
    replan(plan, both);
    world.start(home);
    world.kill(home);
  }
  finishWithSteps(20, 8);
  expectCorrectResults(job);
}

TEST_F(CarryOver, WithoutTheCarriedStateAdvisesHowToGetIt) {
  finish();
  replan("b", {});
  world.start(home);
  EXPECT_THAT(failureOf(home).message, HasSubstr("compile again with --from"));
  replan("a", {});
  EXPECT_THAT(checkpointsOf(home), ElementsAre(8, 12));
}

TEST_F(CarryOver, DoesNotTakeARunThatHasGoneOnSince) {
  finish();
  fs::copy(job.runFolder(home), job.folder / "home-then", fs::copy_options::recursive);
  fs::copy(job.runFolder(away), job.folder / "away-then", fs::copy_options::recursive);
  finishWithSteps(20, 8);
  replan("b", {job.folder / "home-then", job.folder / "away-then"});
  world.start(home);
  EXPECT_THAT(failureOf(home).message, HasSubstr("has gone on to step 20"));
}

TEST_F(CarryOver, FindsTheMirrorOfALostCloud) {
  job.mirror(away, home);
  finish();
  fs::remove_all(job.runFolder(away));
  replan("b", {job.runFolder(home)});
  finishWithSteps(20, 8);
  EXPECT_EQ(readResults(job).weights, computeAlone(job).weights);
  EXPECT_EQ(readResults(job).losses, computeAlone(job).losses);
}

TEST_F(CarryOver, PassesOverADamagedCheckpoint) {
  finish();
  must(writeFile(job.runFolder(away) / "checkpoints/step-12/optimizer.safetensors", "bit rot"));
  EXPECT_THAT(must(EarlierRun::open(both)).passedOver(),
              ElementsAre(HasSubstr("has changed since it was saved")));
  replan("b", both);
  finishWithSteps(20, 12);
  expectCorrectResults(job);
}

TEST_F(CarryOver, StartsWhereADivergedRunWasHealthyAndNeverGoesBehindThat) {
  world.startAll();
  world.device(home).inflatedUpdate = 8;
  world.device(home).poisonedUpdate = 11;
  ASSERT_TRUE(world.runToEnd());
  replan("b", both);
  world.startAll();
  world.device(home).poisonedUpdate = 1;
  EXPECT_THAT(failureOf(away).message, HasSubstr("step 5: the loss is not finite"));
  ASSERT_TRUE(world.runToEnd());
  finishWithSteps(12, 8);
  expectCorrectResults(job);
}

TEST_F(CarryOver, SurvivesTheLossOfAMirroredDiskRightAfterwards) {
  job.mirror(away, home);
  finish();
  replan("b", both);
  job.settings.steps = 40;
  job.settings.keepCheckpoints = 1;
  runToStep(30);
  world.kill(away);
  fs::remove_all(job.runFolder(away));
  finish();
  EXPECT_EQ(readResults(job).weights, computeAlone(job).weights);
}

} // namespace
} // namespace neb::sim
