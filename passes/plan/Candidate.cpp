#include "passes/plan/Candidate.h"

#include "passes/plan/Sketch.h"
#include "passes/schedule/Footprint.h"

#include <cmath>

using namespace mlir;

namespace neb::plan {
namespace {

// Faults, gravest first. A share that is too small counts up to `kLeastShare`.
constexpr double kOverflowFault = 1e3, kIdleFault = 10, kExposedLabelsFault = 1e-3;

/// While a stage runs, about this many of its largest tensors are alive beside those that it keeps.
constexpr double kWorkingTensors = 4;
/// The plan checks the real stages, so the sketch leaves room for its own errors.
constexpr double kActivationMargin = 1.1;

/// What a candidate gives one cloud.
struct Share {
  Holdings holdings;
  Work work;
  /// The segments from its first to the route's end; 0 if the route leaves it out.
  int64_t depth = 0;
  Footprint keeping, recomputing;
};

std::vector<Share> findShares(const Candidate &candidate, const Sketch &sketch,
                              const Estimator &estimator) {
  std::vector<Share> shares(estimator.topology.clouds.size());
  double scale = kActivationMargin * candidate.batching->buckets.front().scale;
  for (auto [index, segment] : llvm::enumerate(sketch.segments)) {
    Share &share = shares[candidate.tour->clouds[index]];
    const Load &load = segment.load;
    share.holdings += segment.holdings;
    share.work += load.total(1);
    share.depth = std::max<int64_t>(share.depth, sketch.segments.size() - index);

    double working = kWorkingTensors * load.largestBytes,
           messages = 4 * estimator.workload.boundaryBytes;
    double deferred = sketch.defers(index, /*recomputes=*/false) ? load.deferredBytes : 0;
    double boundary = estimator.workload.boundaryBytes;
    double stretch = stretchBytes(load.savedBytes, boundary,
                                  std::min(share.depth, candidate.batching->microBatches));
    // A stretch ends only at a narrow point, so it may run over or fall short.
    double checkpoints = stretch < load.savedBytes ? 2 * boundary * load.savedBytes / stretch : 0;
    share.keeping.bytesPerMicroBatch += scale * (load.savedBytes + deferred + messages);
    share.keeping.fixedBytes = std::max(share.keeping.fixedBytes, scale * working);
    share.recomputing.bytesPerMicroBatch += scale * (checkpoints + messages);
    share.recomputing.fixedBytes = std::max(
        share.recomputing.fixedBytes, scale * (working + std::min(load.savedBytes, 2 * stretch)));
  }
  for (auto [cloud, share] : llvm::zip(estimator.topology.clouds, shares)) {
    double stored = estimator.workload.storedBytes(share.holdings, CloudOp(cloud).getReplicas());
    share.keeping.fixedBytes += stored;
    share.recomputing.fixedBytes += stored;
  }
  return shares;
}

/// The micro-batches that the schedule would have alive in each replica of a cloud.
int64_t wantedInFlight(const Candidate &candidate, const Share &share, CloudOp cloud) {
  int64_t all = llvm::divideCeil(candidate.batching->microBatches, cloud.getReplicas());
  if (candidate.schedule == ScheduleKind::Blocking || candidate.tour->size() == 1)
    return candidate.schedule == ScheduleKind::GPipe ? all : 1;
  if (candidate.schedule == ScheduleKind::OneForwardOneBackward)
    return std::clamp<int64_t>(share.depth, 1, all);
  return std::min(all, candidate.window);
}

/// When a cloud that cannot keep as many micro-batches as it wants turns to recomputing.
enum class Thrift { IfNoneFits, IfPipelineStalls, Always };

} // namespace

double Batching::meanScale() const {
  double sum = 0;
  for (const Bucket &bucket : buckets)
    sum += bucket.scale * bucket.count;
  return sum / microBatches;
}

double overflowFault(std::optional<uint64_t> memory, double bytes) {
  double ratio = memory ? bytes / *memory : 0;
  return ratio > 1 ? kOverflowFault * ratio * ratio : 0;
}

double idlenessFault(double share, bool holdsWeights) {
  // Rounded, so that time decides between cuts that give almost the same shares.
  return (holdsWeights ? 0 : kIdleFault) + std::ceil(20 * std::max(0.0, kLeastShare - share)) / 20;
}

Estimator::Estimator(const Topology &topology, const Workload &workload, ScheduleOp pins)
    : topology(topology), workload(workload), pins(pins) {
  Work whole;
  for (const Load &load : workload.loads)
    whole += load.total(1);
  for (CloudOp cloud : topology.clouds) {
    rates.push_back(Rates::of(cloud));
    capacities.push_back(cloud.getReplicas() / rates.back().secondsFor(whole));
  }
}

Outcome Estimator::estimate(const Candidate &candidate) {
  played += workload.skeleton.nodes.size() / 8;
  std::optional<Sketch> sketch = Sketch::of(candidate, *this);
  if (!sketch)
    return {.faults = HUGE_VAL,
            .seconds = HUGE_VAL,
            .inFlight = SmallVector<int64_t>(rates.size(), 1),
            .recomputes = SmallVector<bool>(rates.size())};
  std::vector<Share> shares = findShares(candidate, *sketch, *this);

  double faults = sketch->exposesLabels ? kExposedLabelsFault : 0, capacity = 0;
  for (auto [cloud, share] : llvm::enumerate(shares))
    capacity += share.depth ? capacities[cloud] : 0;
  for (auto [cloud, share] : llvm::enumerate(shares))
    if (share.depth)
      faults += idlenessFault(rates[cloud].secondsFor(share.work) * capacity /
                                  CloudOp(topology.clouds[cloud]).getReplicas(),
                              share.holdings.trained + share.holdings.frozen > 0);

  auto fit = [&](Thrift thrift) {
    Outcome outcome{.faults = faults};
    for (auto [op, share] : llvm::zip(topology.clouds, shares)) {
      CloudOp cloud = op;
      int64_t wanted = pins.getInFlight().value_or(wantedInFlight(candidate, share, cloud));
      bool isFixed = pins.getInFlight() || candidate.schedule != ScheduleKind::Auto;
      int64_t needed = thrift == Thrift::IfNoneFits ? 1 : std::min(wanted, share.depth);
      bool recomputes = pins.getRecompute().value_or(
          share.keeping.mostInFlight(cloud, wanted) <
              (isFixed || thrift == Thrift::Always ? wanted : needed) &&
          share.recomputing.bytesFor(wanted) < share.keeping.bytesFor(wanted));
      const Footprint &footprint = recomputes ? share.recomputing : share.keeping;
      int64_t inFlight =
          isFixed ? wanted : std::max<int64_t>(1, footprint.mostInFlight(cloud, wanted));
      double bytes = footprint.bytesFor(inFlight);
      outcome.faults += overflowFault(cloud.getMemory(), bytes);
      if (cloud.getMemory())
        outcome.missingBytes = std::max(outcome.missingBytes, bytes - *cloud.getMemory());
      outcome.inFlight.push_back(inFlight);
      outcome.recomputes.push_back(recomputes);
    }
    return outcome;
  };

  Flow update = sketch->update();
  std::optional<Outcome> best;
  SmallVector<bool> tried;
  for (Thrift thrift : {Thrift::IfNoneFits, Thrift::IfPipelineStalls, Thrift::Always}) {
    Outcome outcome = fit(thrift);
    if (std::exchange(tried, outcome.recomputes) == outcome.recomputes)
      continue;
    std::vector<Flow> flows;
    flows.reserve(candidate.batching->buckets.size());
    Step step{.update = &update, .inFlight = outcome.inFlight};
    for (const Batching::Bucket &bucket : candidate.batching->buckets)
      if (bucket.count > 0)
        step.microBatches.insert(
            step.microBatches.end(), bucket.count,
            &flows.emplace_back(sketch->microBatch(bucket.scale, outcome.recomputes)));
    played += step.size();
    outcome.seconds = simulate(step, topology);
    if (!best || outcome.beats(*best))
      best = outcome;
  }
  return *best;
}

} // namespace neb::plan
