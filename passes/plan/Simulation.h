// Predicts a step's time by playing the runtime's scheduling rules with estimated costs. The
// planner plays sketches of its candidates, and the plan plays the stages that were really made.
#pragma once

#include "passes/Topology.h"

namespace neb::plan {

/// A run of a stage, or a message's turn on a link.
struct Activity {
  std::optional<int> cloud; ///< Of a stage.
  std::optional<int> lane;  ///< Of a message. One too small to queue needs none.
  double seconds = 0;
  /// How long after the cloud or lane is free again the result arrives.
  double latency = 0;
  int64_t priority = 0;
  bool yields = false;
  /// Earlier activities of the same flow.
  llvm::SmallVector<int, 2> needs;
};

/// What one run of a graph does.
using Flow = std::vector<Activity>;

struct Step {
  std::vector<const Flow *> microBatches;
  const Flow *update = nullptr;
  /// By cloud, for each of its replicas.
  llvm::SmallVector<int64_t> inFlight;

  size_t size() const;
};

/// The time from one step's end to the next one's.
double simulate(const Step &step, const Topology &topology);

/// How many of `count` micro-batches each bucket runs, given its share of them.
llvm::SmallVector<int64_t> apportion(llvm::ArrayRef<double> shares, int64_t count);

} // namespace neb::plan
