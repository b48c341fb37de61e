// One cloud's real engine, whose work is done at once and whose envelopes pile up.
#pragma once

#include "runtime/engine/Engine.h"
#include "test/sim/HashDevice.h"
#include "test/sim/ToyJob.h"

#include <deque>

namespace neb::fuzz {

/// A host without threads or sockets.
class InstantHost : public Clock, public Executor, public Transport {
public:
  Seconds now() const override { return time; }
  void submit(Work work, Done done) override { jobs.emplace_back(work, done); }
  void send(CloudId, proto::Envelope envelope) override { sent.push_back(std::move(envelope)); }
  void sendWhenIdle(CloudId peer, proto::Envelope envelope) override { send(peer, envelope); }
  Traffic traffic() const override { return {}; }
  LinkFigures figuresOf(CloudId) const override { return {.bytesPerSecondOut = 1e7}; }

  Seconds time{};
  std::deque<std::pair<Work, Done>> jobs;
  std::deque<proto::Envelope> sent;
  Host host{*this, *this, *this, *this};
};

class LoneCloud : public InstantHost {
public:
  /// Runs `bundle` with the weights, data and run folder that `job` has for its cloud `id`.
  static Result<std::unique_ptr<LoneCloud>> open(const sim::ToyJob &job, CloudId id,
                                                 const proto::Bundle &bundle, uint64_t process = 1);
  LoneCloud(const sim::ToyJob &job, CloudId id, const proto::Bundle &bundle, uint64_t process,
            std::unique_ptr<RunFolder> folder);

  /// Does all that needs no other cloud.
  void settle();
  bool hasFinished() const { return engine.outcome() && *engine.outcome(); }

  std::unique_ptr<RunFolder> run;
  sim::HashDevice device;
  LocalCloud cloud;
  Engine engine;
};

} // namespace neb::fuzz
