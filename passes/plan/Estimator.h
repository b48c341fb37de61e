// One way to run a job, and what it is predicted to cost.
#pragma once

#include "passes/compress/Codecs.h"
#include "passes/plan/Routes.h"
#include "passes/schedule/Footprint.h"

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
  const CandidateRoute *route = nullptr;
  Cuts cuts;
  const Batching *batching = nullptr;
  /// By link.
  llvm::SmallVector<CodecPair> codecs;
  ScheduleKind schedule = ScheduleKind::Auto;
  /// By device, the most micro-batches in flight, where memory allows that many.
  llvm::SmallVector<int64_t> windows;
  /// How many times as long as their bandwidths say the links take.
  double congestion = 1;
};

struct Outcome {
  /// How far the candidate is from being allowed; 0 at best. It outranks time.
  double faults = 0;
  /// The gravest of them, in words.
  llvm::StringRef fault;
  double seconds = 0;
  /// The most that any device's work falls short of the share that its speed suggests, up to 1.
  double unevenness = 0;
  /// The most that any device lacks.
  double missingBytes = 0;
  /// By device.
  llvm::SmallVector<int64_t> inFlight;
  llvm::SmallVector<bool> recomputes;
  llvm::SmallVector<Footprint> footprints;

  /// Among plans that are about as fast, an even one spreads the memory too.
  double cost() const { return seconds * (1 + 0.02 * unevenness); }
  /// Whether it has fewer faults, or as many and costs less by more than `margin`.
  bool beats(const Outcome &other, double margin = 1e-4) const {
    return faults != other.faults ? faults < other.faults : cost() < other.cost() * (1 - margin);
  }
};

/// The fault of a device that holds no weight. The job lists it to have it take a part.
constexpr double kIdleFault = 10;

/// The fault of a device that needs `bytes` of memory.
double overflowFault(std::optional<uint64_t> memory, double bytes);

class Estimator {
public:
  Estimator(const Topology &topology, const Workload &workload, ScheduleOp pins);

  /// Places the workload, fits each device's memory, and plays the step.
  Outcome estimate(const Candidate &candidate);

  /// How many activities all estimates so far have played. The search bounds itself by this and
  /// not by a clock, so that it repeats.
  size_t effort() const { return played; }

  /// The share of the whole model's work that `device` does in a second.
  double capacityOf(int device) const { return capacities[device]; }

  const Topology &topology;
  const Workload &workload;
  /// By device.
  llvm::SmallVector<Rates> rates;

private:
  ScheduleOp pins;
  llvm::SmallVector<double> capacities;
  size_t played = 0;
};

} // namespace neb::plan
