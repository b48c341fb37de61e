// Random jobs under random faults. NEBULA_SIM_SEED runs one schedule, and shows the clouds' logs;
// NEBULA_SIM_SCHEDULES runs fewer or more, and NEBULA_SIM_FIRST_SEED others.
#include "runtime/log/Log.h"
#include "test/sim/Oracle.h"
#include "test/sim/Simulator.h"

#include <gtest/gtest.h>

#include <cmath>

namespace neb::sim {
namespace {

constexpr int kSchedules = 1000;

int64_t codecSwitches = 0, sitesReturned = 0;

bool mayBeAway(const ToyJob &job, CloudId cloud) {
  return job.bundles[0].clouds(int(cloud)).away_after_seconds() > 0;
}

/// Stands for the people and job schedulers that start clouds again.
class Operator {
public:
  Operator(ToyJob &job, Simulator &world) : job(job), world(world) {
    world.onExit = [this](CloudId cloud) {
      const Status &status = *this->world.exits[cloud];
      if (status)
        return;
      // Only a stop, a blow-up, or a full disk at a start or a stop, may end a process early.
      EXPECT_TRUE(status.error().status == ExitStatus::StoppedAndSaved ||
                  (hasBlownUp && status.error().message.ends_with("a healthy loss")) ||
                  status.error().message.ends_with("File too large"))
          << status.error().message;
      startLater(cloud);
    };
    for (CloudId cloud = 0; cloud < job.bundles.size(); ++cloud)
      startLater(cloud);
    faultsLeft = world.dice.between(0, 20);
    strikeLater();
    checkIn();
  }

  bool isDone() const {
    for (CloudId cloud = 0; cloud < job.bundles.size(); ++cloud)
      if ((!mayBeAway(job, cloud) || job.bundles[0].sites_may_leave()) &&
          !(world.exits[cloud] && *world.exits[cloud]))
        return false;
    return true;
  }

  bool hasFilledDisk = false;
  bool hasLostDisk = false;
  bool hasBlownUp = false;

private:
  Seconds outage() { return Seconds(world.dice.fraction() * (world.dice.chance(0.15) ? 90 : 2)); }

  void startLater(CloudId cloud) {
    world.after(outage(), [this, cloud] { world.start(cloud); });
  }

  /// A finished cloud waits only so long for one that is down, which may yet need it.
  void checkIn() {
    world.after(Seconds(200), [this] {
      world.startAll();
      checkIn();
    });
  }

  /// Faults are spaced by the work done, so that they fall in all parts of a run and of a recovery.
  void strikeLater() {
    world.afterWork(world.dice.between(1, world.dice.chance(0.3) ? 4 : 150), [this] {
      if (faultsLeft-- == 0)
        return;
      strike();
      strikeLater();
    });
  }

  /// A cloud that has finished does not come back for another that loses its disk.
  bool isMirrored(CloudId cloud) const {
    const proto::Cloud &entry = job.bundles[0].clouds(int(cloud));
    return entry.has_mirror() && world.stepsRecorded(cloud) < job.settings.steps &&
           !CheckpointStore(job.runFolder(entry.mirror()) / "mirrors" / entry.name() /
                                "checkpoints",
                            job.bundles[0], cloud)
                .list()
                .empty();
  }

  void strike() {
    auto cloud = CloudId(world.dice.between(0, int(job.bundles.size()) - 1));
    int links = job.bundles[0].links_size();
    int fault = world.dice.between(0, 9);
    if (world.isRunning(cloud) && world.dice.chance(0.05)) {
      // It happens once, as after a rate that is then lowered. So the result must be the calm one.
      HashDevice &device = world.device(cloud);
      device.poisonedUpdate = device.updates + 1;
      hasBlownUp = true;
    } else if (fault < 4 && world.isRunning(cloud)) {
      world.kill(cloud);
      if (!hasLostDisk && isMirrored(cloud) && world.dice.chance(0.5)) {
        std::filesystem::remove_all(job.runFolder(cloud));
        hasLostDisk = true;
      }
      startLater(cloud);
    } else if (fault < 5) {
      world.terminate(cloud);
    } else if (fault < 8 && job.bundles[0].sites_may_leave()) {
      world.partition({cloud, CloudId(world.dice.between(0, int(job.bundles.size()) - 1))},
                      10 * outage());
    } else if (fault < 9 && links > 0) {
      world.cut(world.dice.between(0, links - 1), outage());
    } else {
      world.fillDisk(cloud, outage());
      hasFilledDisk = true;
    }
  }

  ToyJob &job;
  Simulator &world;
  int faultsLeft = 0;
};

/// Which steps the others took with a cloud that came and went is not on record. But each of them
/// must have every step once, and that cloud's weights must be those of the steps that it lists.
void expectSoundResults(const ToyJob &job) {
  for (CloudId cloud = 0; cloud < job.bundles.size(); ++cloud) {
    std::vector<int64_t> steps = readSteps(job, cloud);
    EXPECT_EQ(std::ranges::adjacent_find(steps, std::greater_equal()), steps.end());
    if (!mayBeAway(job, cloud))
      EXPECT_EQ(std::ssize(steps), job.settings.steps);
    if (cloud > 0 && std::filesystem::exists(job.runFolder(cloud) / "summary.json"))
      EXPECT_EQ(readResults(job).weights[cloud], computeAlone(job).weights[cloud]);
  }
}

/// All sites tell one story of who took part, and it gives their weights.
void expectOneStory(const ToyJob &job) {
  SiteLog newest = readNewestSiteLog(job);
  // A site that has finished does not hear of those that fetch the result later.
  auto storyOf = [&](const SiteLog &log) {
    std::vector<std::tuple<int64_t, std::set<CloudId>, std::map<CloudId, CloudId>>> story;
    for (const SiteChange &change : log.changes())
      if (change.step < job.settings.steps)
        story.emplace_back(change.step, change.away, change.donors);
    return story;
  };
  for (CloudId site = 0; site < job.bundles.size(); ++site) {
    EXPECT_EQ(storyOf(readSiteLog(job, site)), storyOf(newest));
    std::vector<int64_t> steps = readSteps(job, site);
    EXPECT_EQ(std::ranges::adjacent_find(steps, std::greater_equal()), steps.end());
  }
  EXPECT_EQ(readResults(job).weights, computeAlone(job).weights) << newest.text();
  for (const SiteChange &change : newest.changes())
    sitesReturned += std::ssize(change.donors);
}

/// Each link's bandwidth leaps up or down every few steps.
void keepChangingRates(const ToyJob &job, Simulator &world) {
  world.after(Seconds(10 * world.dice.fraction()), [&] {
    world.setBandwidth(world.dice.between(0, job.bundles[0].links_size() - 1),
                       3e5 * std::pow(1e4, world.dice.fraction()));
    keepChangingRates(job, world);
  });
}

/// All clouds have the same record of the codecs, and a calm run that replays it ends alike.
void expectReplay(const ToyJob &job, uint64_t seed, Shape shape) {
  std::filesystem::path record = job.runFolder(job.owner()) / kCodecsFile;
  for (CloudId cloud = 0; cloud < job.bundles.size(); ++cloud)
    EXPECT_EQ(must(readFile(job.runFolder(cloud) / kCodecsFile)), must(readFile(record)));
  codecSwitches += std::ranges::count(must(readFile(record)), '\n') - 1;
  ToyJob again(seed, int(job.bundles.size()), shape);
  again.settings = job.settings;
  again.adapt();
  Simulator calm(again, seed);
  calm.replay = record;
  calm.startAll();
  ASSERT_TRUE(calm.runToEnd());
  EXPECT_EQ(readResults(again).weights, readResults(job).weights);
}

enum class Twist { None, Absences, ChangingRates };

void runSchedule(uint64_t seed, Shape shape, Twist twist) {
  bool allowsAbsence = twist == Twist::Absences, adapts = twist == Twist::ChangingRates;
  SCOPED_TRACE(fmt::format("NEBULA_SIM_SEED={}", seed));
  Dice dice(~seed);
  bool sitesLeave = allowsAbsence && shape == Shape::Fragments;
  int least = shape == Shape::Streams || twist != Twist::None ? 2 : 1;
  ToyJob job(seed, seed % 50 == 0 ? 8 : dice.between(least, 4 + sitesLeave), shape);
  for (proto::Link &link : *job.bundles[0].mutable_links()) {
    link.set_bits_per_second(1e4 * std::pow(1e3, dice.fraction()));
    link.set_rtt_seconds(0.3 * dice.fraction());
  }
  // Long enough for a cloud to leave and come back, or for codecs to change both ways.
  job.settings.steps *= twist == Twist::None ? 1 : 5;
  job.settings.mirrorEvery = dice.between(0, 3);
  for (CloudId cloud = 0; cloud < job.bundles.size(); ++cloud) {
    std::vector peers = peersOf(job.bundles[cloud]);
    if (allowsAbsence && (cloud > 0 || sitesLeave) && dice.chance(0.8))
      job.allowAway(cloud, Seconds(dice.chance(0.7) ? 0.1 : 10));
    if (twist == Twist::None && !peers.empty() && dice.chance(0.4))
      job.mirror(cloud, peers.back());
  }
  if (adapts)
    job.adapt();
  Simulator world(job, dice.bits());
  if (adapts) {
    world.tensorScale = 500;
    for (int link = 0; link < job.bundles[0].links_size(); ++link)
      world.setBandwidth(link, 1e6);
    keepChangingRates(job, world);
  }
  Operator staff(job, world);
  ASSERT_TRUE(world.runUntil([&] { return staff.isDone() || testing::Test::HasFailure(); }))
      << "the run did not end";
  if (sitesLeave)
    expectOneStory(job);
  else if (allowsAbsence)
    expectSoundResults(job);
  else if (staff.hasLostDisk) // A mirror holds checkpoints, so a lost disk's metrics stay lost.
    EXPECT_EQ(readResults(job).weights, computeAlone(job).weights);
  else
    expectCorrectResults(job, /*mayLackPredictions=*/staff.hasFilledDisk);
  if (adapts)
    expectReplay(job, seed, shape);
}

/// Runs one in `share` of the schedules.
void runSchedules(int share, Shape shape, Twist twist = Twist::None) {
  if (const char *seed = std::getenv("NEBULA_SIM_SEED")) {
    startLogging();
    return runSchedule(std::stoull(seed), shape, twist);
  }
  const char *count = std::getenv("NEBULA_SIM_SCHEDULES");
  int schedules = count ? std::stoi(count) : kSchedules;
  const char *first = std::getenv("NEBULA_SIM_FIRST_SEED");
  for (int index = 0; index * share < schedules && !testing::Test::HasFailure(); ++index)
    runSchedule((first ? std::stoull(first) : 0) + index, shape, twist);
}

TEST(Faults, NeverLoseOrDoubleAStep) { runSchedules(1, Shape::Pipeline); }
TEST(Faults, WithSeveralDataSets) { runSchedules(20, Shape::SeveralDataSets); }
TEST(Faults, WithPairedData) { runSchedules(20, Shape::Paired); }
TEST(Faults, WithPhasesOfAnExchange) { runSchedules(20, Shape::DataParallel); }
TEST(Faults, WithUpdatesUnderWay) { runSchedules(10, Shape::Fragments); }
TEST(Faults, WithStreams) { runSchedules(20, Shape::Streams); }
TEST(Faults, WithCloudsThatMayBeAway) { runSchedules(20, Shape::Streams, Twist::Absences); }

TEST(Faults, WithSitesThatLeaveReturnAndAreCutOff) {
  runSchedules(20, Shape::Fragments, Twist::Absences);
  // A few schedules may all be calm.
  EXPECT_TRUE(sitesReturned > 0 || std::getenv("NEBULA_SIM_SCHEDULES"));
}

TEST(Faults, WithRatesThatChangeAndCodecsThatFollow) {
  runSchedules(20, Shape::Pipeline, Twist::ChangingRates);
  runSchedules(100, Shape::SeveralDataSets, Twist::ChangingRates);
  EXPECT_GT(codecSwitches, 0);
}

} // namespace
} // namespace neb::sim
