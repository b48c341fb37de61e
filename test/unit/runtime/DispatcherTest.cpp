// Replicas under the real engine, with all ranks in this thread and their work in a seeded order.
#include "runtime/engine/Engine.h"
#include "test/sim/HashDevice.h"
#include "test/unit/runtime/Expectations.h"

#include <cstring>

namespace neb {
namespace {

constexpr size_t kReplicas = 3;

/// Work has its effect at one turn, and is reported at a later one.
struct Queue : Executor {
  void submit(Work work, Done done) override {
    auto status = std::make_shared<Status>();
    turns.emplace_back([=] { *status = work(); });
    turns.emplace_back([=] { done(*status); });
  }
  std::deque<std::function<void()>> turns;
};

class Replicas : public Cluster, Clock, Transport {
public:
  /// Runs the job to its end, or until it has been asked to stop after so many turns.
  static Status run(sim::ToyJob &job, const std::filesystem::path &out, uint64_t seed,
                    int turnsUntilStop = -1) {
    const proto::Bundle &bundle = job.bundles[0];
    Replicas world(bundle);
    std::unique_ptr<RunFolder> folder = must(RunFolder::open(out, bundle));
    LocalCloud cloud(bundle, job.bundleFolder(0), job.settings, *folder, world.device(0), nullptr,
                     &world);
    must(cloud.openData(job.dataFolder()));
    Host host{world, world.queues[0], world.queues.back(), world};
    Engine engine(cloud, host, /*process=*/1);
    sim::Dice dice(seed);
    for (int turn = 0; engine.advance(), !engine.outcome(); ++turn) {
      if (turn == 1'000'000)
        return systemFailure("the run hangs");
      if (turn == turnsUntilStop)
        engine.requestStop();
      if (auto &turns = world.queues[dice.bits() % world.queues.size()].turns; !turns.empty()) {
        turns.front()();
        turns.pop_front();
      }
    }
    return *engine.outcome();
  }

private:
  explicit Replicas(const proto::Bundle &bundle) {
    for (size_t rank = 0; rank < kReplicas; ++rank)
      devices.emplace_back(bundle);
  }

  Device &device(size_t rank) override { return devices[rank]; }
  Executor &stageExecutor(size_t rank) override { return queues[rank]; }
  Executor &collectiveExecutor(size_t) override { return queues[kReplicas]; }
  std::optional<int64_t> peakMemoryBytes(size_t) override { return std::nullopt; }
  Status copy(size_t, const Ranges &, size_t, const Ranges &) override {
    return systemFailure("each replica has one device");
  }

  Status collect(Collective collective, size_t, std::span<const Ranges> byReplica) override {
    EXPECT_EQ(collective, Collective::AllReduce);
    for (size_t tensor = 0; tensor < byReplica[0].size(); ++tensor) {
      auto [sum, bytes] = byReplica[0][tensor];
      for (const Ranges &other : byReplica.subspan(1))
        std::transform(sum, sum + bytes, other[tensor].start, sum,
                       [](std::byte a, std::byte b) { return std::byte(int(a) + int(b)); });
      for (const Ranges &other : byReplica.subspan(1))
        std::memcpy(other[tensor].start, sum, bytes);
    }
    return {};
  }

  Seconds now() const override { return {}; }
  void send(CloudId, proto::Envelope) override {}
  void sendWhenIdle(CloudId, proto::Envelope) override {}
  Traffic traffic() const override { return {}; }
  LinkFigures figuresOf(CloudId) const override { return {}; }

  std::deque<sim::HashDevice> devices;
  std::array<Queue, kReplicas + 2> queues; ///< The ranks', the collectives' and the disk's.
};

/// A sum that came too early, or an update before a sum, would depend on the order. A replica that
/// had drifted from the first would be put right by a resume, and so show too.
TEST(Dispatcher, NeitherTimingNorAResumeChangesWhatReplicasLearn) {
  for (uint64_t seed = 0; seed < 40; ++seed) {
    sim::ToyJob job(seed, /*cloudCount=*/1);
    job.bundles[0].set_replicas(kReplicas);
    must(Replicas::run(job, job.folder / "whole", seed));
    std::ignore = Replicas::run(job, job.folder / "resumed", seed + 1000, int(10 * seed));
    must(Replicas::run(job, job.folder / "resumed", seed + 2000));

    std::string state = fmt::format("checkpoints/step-{}/state.json", job.settings.steps);
    EXPECT_EQ(must(readFile(job.folder / "whole" / state)),
              must(readFile(job.folder / "resumed" / state)))
        << "seed " << seed;
  }
}

} // namespace
} // namespace neb
