// Keeps each of a cloud's ranks at work, and its replicas in step.
//
// An accumulator is summed over the replicas as soon as the last stage that adds to it in a step
// has run, so the later layers' gradients travel while the earlier ones' are computed. Each replica
// then updates its own slice of the weights, and the slices are gathered.
#pragma once

#include "runtime/engine/RoundPlanner.h"
#include "runtime/engine/StageRun.h"

#include <algorithm>

namespace neb {

class Dispatcher {
public:
  /// Told of each stage that has run, on the engine's thread, and of any failure.
  using Report = std::function<void(Result<StageRun *>)>;

  Dispatcher(const LocalCloud &cloud, Host &host, Scheduler &scheduler, Report report);

  /// Gives the scheduler the round's micro-batches, and then the updates. `round` must outlive
  /// them.
  Status open(int64_t step, const Round &round, std::vector<uint32_t> updates);
  /// Starts a stage on each idle rank that has one ready. Those of `delayed` go first, since other
  /// clouds wait for them.
  Status fire(bool mayUpdate, std::span<Scheduler *const> delayed);
  /// Starts and reports nothing more.
  void abandon() { abandoned = true; }

  bool busy() const;
  /// The longest that any rank has computed in this round.
  Seconds busiestRank() const { return std::ranges::max(computed); }

private:
  /// Whether a collective must follow the runs of this stage in a step, for this variable of its.
  bool isShared(const proto::Graph &graph, const proto::Stage &stage, uint32_t variable) const;
  void start(size_t rank, Scheduler &source, Firing firing);
  Status finish(Scheduler &source, StageRun &run);
  void share(const Firing &firing, const std::vector<uint32_t> &variables);

  const LocalCloud &cloud;
  Host &host;
  Scheduler &scheduler;
  Report report;
  std::vector<Jobs> stages;      ///< By rank.
  std::vector<Jobs> collectives; ///< By device.
  bool abandoned = false;

  int64_t step = 0;
  const Round *round = nullptr;
  std::vector<Seconds> computed; ///< By rank.
  std::vector<size_t> runsLeft;  ///< By variable, until it is shared.
};

} // namespace neb
