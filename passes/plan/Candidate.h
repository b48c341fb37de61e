// One way to run a job, and what it is predicted to cost.
#pragma once

#include "passes/compress/Codecs.h"
#include "passes/plan/Routes.h"

namespace neb::plan {

/// A way to cut a batch into micro-batches.
struct Batching {
  struct Bucket {
    double scale = 1; ///< Its tokens, over those of the workload's graph.
    int64_t count = 0;
  };
  int64_t microBatches = 1;
  /// The largest first, as they run.
  llvm::SmallVector<Bucket> buckets;

  double meanScale() const;
};

struct Candidate {
  const Tour *tour = nullptr;
  Cuts cuts;
  const Batching *batching = nullptr;
  /// By link.
  llvm::SmallVector<CodecPair> codecs;
  ScheduleKind schedule = ScheduleKind::Auto;
  /// The most micro-batches in flight in any cloud, where memory allows that many.
  int64_t window = std::numeric_limits<int64_t>::max();
  /// How many times as long as their bandwidths say the links take.
  double congestion = 1;
};

struct Outcome {
  /// How far the candidate is from giving each cloud a share that it can hold; 0 at best. It
  /// outranks time.
  double faults = 0;
  double seconds = 0;
  /// The most that any cloud lacks.
  double missingBytes = 0;
  /// By cloud.
  llvm::SmallVector<int64_t> inFlight;
  llvm::SmallVector<bool> recomputes;

  /// Whether it has fewer faults, or as many and is faster by more than `margin` of the time.
  bool beats(const Outcome &other, double margin = 1e-4) const {
    return faults != other.faults ? faults < other.faults : seconds < other.seconds * (1 - margin);
  }
};

/// A job lists a cloud to have it work, even where leaving it out would be faster. Each must do
/// this much of the share that its speed suggests.
constexpr double kLeastShare = 0.5;

/// The fault of a cloud that needs `bytes` of memory.
double overflowFault(std::optional<uint64_t> memory, double bytes);
/// The fault of a cloud that does this much of the share that its speed suggests.
double idlenessFault(double share, bool holdsWeights);

class Estimator {
public:
  Estimator(const Topology &topology, const Workload &workload, ScheduleOp pins);

  /// Places the workload, fits each cloud's memory, and plays the step.
  Outcome estimate(const Candidate &candidate);

  /// How many activities all estimates so far have played. The search bounds itself by this and
  /// not by a clock, so that it repeats.
  size_t effort() const { return played; }

  /// The share of the whole model's work that `cloud` does in a second.
  double capacityOf(int cloud) const { return capacities[cloud]; }

  const Topology &topology;
  const Workload &workload;
  /// By cloud.
  llvm::SmallVector<Rates> rates;

private:
  ScheduleOp pins;
  llvm::SmallVector<double> capacities;
  size_t played = 0;
};

} // namespace neb::plan
