// Data-parallel sites that go on without each other.
#include "test/sim/Oracle.h"
#include "test/sim/Simulator.h"

#include <gtest/gtest.h>

namespace neb::sim {
namespace {

constexpr Seconds kPatience{20};

struct Sites {
  /// Takes the next seed whose exchanges have a delay.
  static uint64_t delayed(uint64_t seed, int count) {
    while (ToyJob(seed, count, Shape::Fragments).bundles[0].graphs().rbegin()->delay() == 0)
      ++seed;
    return seed;
  }

  Sites(uint64_t seed, int count)
      : job(delayed(100 * seed, count), count, Shape::Fragments), world(job, seed) {
    job.settings = {.steps = 60, .checkpointEvery = 25};
    for (CloudId site = 0; site < job.bundles.size(); ++site)
      job.allowAway(site, kPatience);
    world.startAll();
  }

  void runTo(CloudId site, int64_t step) {
    ASSERT_TRUE(world.runUntil([&] { return world.stepsRecorded(site) >= step; }));
  }

  std::vector<SiteChange> changes() const { return readNewestSiteLog(job).changes(); }

  void expectToFinishAsLogged() {
    ASSERT_TRUE(world.runToEnd());
    EXPECT_EQ(readResults(job).weights, computeAlone(job).weights);
  }

  ToyJob job;
  Simulator world;
};

TEST(Sites, LoseNoStepWhenAnyOneIsKilled) {
  for (uint64_t seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    Sites sites(seed, 4);
    CloudId lost = seed % 4, other = (lost + 1) % 4;
    int64_t reached = 10 + int64_t(seed);
    sites.runTo(other, reached);
    sites.world.kill(lost);
    if (seed % 3 == 0)
      std::filesystem::remove_all(sites.job.runFolder(lost));
    sites.runTo(other, 40);
    sites.world.start(lost);
    sites.expectToFinishAsLogged();

    std::vector<SiteChange> changes = sites.changes();
    ASSERT_EQ(changes.size(), 2);
    EXPECT_GE(changes[0].step, reached);
    EXPECT_EQ(changes[0].away, std::set{lost});
    EXPECT_GE(changes[1].step, 40);
    EXPECT_TRUE(changes[1].away.empty() && changes[1].donors.contains(lost));
  }
}

TEST(Sites, AreUnchangedByAKillThatIsMendedInTime) {
  Sites sites(0, 4);
  sites.runTo(0, 30);
  sites.world.kill(2);
  sites.world.start(2);
  sites.expectToFinishAsLogged();
  EXPECT_TRUE(sites.changes().empty());
}

TEST(Sites, KeepTheWorkOfTheLastGroupThatTrained) {
  Sites sites(1, 3);
  Simulator &world = sites.world;
  sites.runTo(0, 5);
  world.kill(2);
  sites.runTo(0, 15);
  world.kill(1);
  // The first site agrees to new groups, whose other member never gets its checkpoint.
  world.setBandwidth(1, 2000);
  for (int attempt = 0; attempt < 3; ++attempt) {
    world.start(2);
    ASSERT_TRUE(world.runUntil([&] {
      return RunFolder(sites.job.runFolder(2), sites.job.bundles[2]).promise().term == attempt + 2;
    }));
    world.kill(2);
  }
  world.kill(0);
  world.setBandwidth(1, 1e9);
  world.start(1);
  world.start(2);
  sites.runTo(1, 40);
  world.start(0);
  sites.expectToFinishAsLogged();
  EXPECT_GE(sites.changes().back().step, 40);
}

TEST(Sites, DoNotCountOneWhoseFolderIsNew) {
  Sites sites(2, 3);
  Simulator &world = sites.world;
  sites.runTo(1, 5);
  world.kill(0);
  sites.runTo(1, 30);
  world.kill(1);
  world.kill(2);
  std::filesystem::remove_all(sites.job.runFolder(1));
  world.start(0);
  world.start(1);
  world.runUntil([] { return false; }, 5 * kPatience);
  EXPECT_EQ(world.stepsRecorded(1), 0);
  world.start(2);
  sites.expectToFinishAsLogged();
  EXPECT_GE(sites.changes().back().step, 25);
}

TEST(Sites, GoOnInOnlyOneHalfOfAPartition) {
  for (const auto &[count, cutOff] :
       {std::pair(2, std::set<CloudId>{1}), {3, {0}}, {4, {1, 3}}, {5, {0, 2}}}) {
    SCOPED_TRACE(count);
    Sites sites(count, count);
    CloudId behind = *cutOff.begin(), ahead = behind == 0 ? 1 : 0;
    sites.runTo(ahead, 10);
    sites.world.partition(cutOff, Seconds(1000));
    sites.world.runUntil([] { return false; }, Seconds(900));
    EXPECT_EQ(sites.world.stepsRecorded(ahead), 60);
    EXPECT_LT(sites.world.stepsRecorded(behind), 20);
    sites.world.runUntil([] { return false; }, Seconds(100));
    sites.world.startAll();
    sites.expectToFinishAsLogged();
  }
}

} // namespace
} // namespace neb::sim
