#include "passes/plan/Estimator.h"

#include "passes/plan/Sketch.h"

#include "passes/replicate/SplitStage.h"

#include <cmath>

using namespace mlir;

namespace neb::plan {
namespace {

/// Overflow is graver than `kIdleFault`, and exposed labels less so.
constexpr double kOverflowFault = 1e3, kExposedLabelsFault = 1e-3;

/// The plan checks the real stages, so the sketch leaves room for its own errors.
constexpr double kActivationMargin = 1.02;

/// What a candidate gives one device.
struct Share {
  Holdings holdings;
  Work work;
  /// The segments from its first to the route's end; 0 if the route leaves it out.
  int64_t depth = 0;
  double messageBytes = 0;
  Footprint keeping, recomputing;
};

std::vector<Share> findShares(const Candidate &candidate, const Sketch &sketch,
                              const Estimator &estimator) {
  std::vector<Share> shares(estimator.topology.devices.size());
  double scale = kActivationMargin * candidate.batching->buckets.front().scale;
  for (auto [index, segment] : llvm::enumerate(sketch.segments)) {
    Share &share = shares[candidate.route->devices[index]];
    const Load &load = segment.load;
    share.holdings += segment.holdings;
    share.work += load.total(1);
    int64_t depth = sketch.segments.size() - index;
    share.depth = std::max(share.depth, depth);

    share.messageBytes += scale * segment.messageBytes;
    double deferred = sketch.defers(index, /*recomputes=*/false) ? load.deferredBytes : 0;
    double working = load.workingBytes + load.lastingBytes;
    // With replicas, a backward pass that nothing waits for runs in parts. Most end within a layer,
    // and so hand on the gradients of both the residual and a branch.
    int device = candidate.route->devices[index];
    bool isSplit =
        DeviceOp(estimator.topology.devices[device]).getReplicas() > 1 && !segment.returnsGradients;
    double handOvers = isSplit ? kBackwardParts - 1 : 0;
    double boundary = estimator.workload.on(device).boundaryBytes;
    double always = load.inputBytes + segment.copyBytes + handOvers * 2 * boundary;
    share.keeping.bytesPerMicroBatch += scale * (always + load.savedBytes + deferred);
    share.keeping.fixedBytes = std::max(share.keeping.fixedBytes, scale * working);

    Sketch::Stretches stretches = sketch.stretchesOf(
        index, usualInFlight(candidate.batching->microBatches, sketch.segments.size()));
    // Each part also hands on what is left of a stretch that it has computed again.
    always += handOvers * std::sqrt(load.savedBytes * boundary) / 2;
    share.recomputing.bytesPerMicroBatch +=
        scale * (always + segment.receivedBytes + stretches.keptBytes);
    share.recomputing.fixedBytes = std::max(share.recomputing.fixedBytes,
                                            scale * (load.lastingBytes + stretches.workingBytes));
  }
  for (auto [device, share] : llvm::zip(estimator.topology.devices, shares)) {
    double resident =
        share.holdings.residentBytes(DeviceOp(device).getReplicas()) + share.messageBytes;
    share.keeping.fixedBytes += resident;
    share.recomputing.fixedBytes += resident;
  }
  return shares;
}

/// The micro-batches that the schedule would have alive in each replica of a device.
int64_t wantedInFlight(const Candidate &candidate, const Share &share, DeviceOp device,
                       int64_t window) {
  int64_t all = llvm::divideCeil(candidate.batching->microBatches, device.getReplicas());
  if (candidate.schedule == ScheduleKind::GPipe)
    return all;
  if (candidate.schedule == ScheduleKind::Blocking || candidate.route->size() == 1)
    return 1;
  if (candidate.schedule == ScheduleKind::OneForwardOneBackward)
    return std::clamp<int64_t>(share.depth, 1, all);
  return std::min(all, window);
}

/// When a device that cannot keep as many micro-batches as it wants turns to recomputing.
enum class Recomputing { IfNoneFits, IfPipelineStalls, Always };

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

Estimator::Estimator(const Topology &topology, const Workload &workload, ScheduleOp pins)
    : topology(topology), workload(workload), pins(pins) {
  for (auto [index, device] : llvm::enumerate(topology.devices)) {
    Work whole;
    for (const Load &load : workload.on(index).loads)
      whole += load.total(1);
    rates.push_back(traitsOf(device).rates);
    capacities.push_back(DeviceOp(device).getReplicas() / secondsFor(rates.back(), whole));
  }
}

Outcome Estimator::estimate(const Candidate &candidate) {
  played += workload.skeleton.nodes.size() / 8;
  std::optional<Sketch> sketch = Sketch::of(candidate, *this);
  if (!sketch)
    return {.faults = HUGE_VAL,
            .seconds = HUGE_VAL,
            .inFlight = SmallVector<int64_t>(rates.size(), 1),
            .recomputes = SmallVector<bool>(rates.size()),
            .footprints = SmallVector<Footprint>(rates.size())};
  std::vector<Share> shares = findShares(candidate, *sketch, *this);

  Outcome placed;
  if (sketch->exposesLabels)
    placed = {kExposedLabelsFault, "the last layer's gradient would give the labels away"};
  double capacity = 0;
  for (auto [device, share] : llvm::enumerate(shares))
    capacity += share.depth ? capacities[device] : 0;
  for (auto [device, share] : llvm::enumerate(shares)) {
    if (!share.depth)
      continue;
    double part = secondsFor(rates[device], share.work) * capacity /
                  DeviceOp(topology.devices[device]).getReplicas();
    placed.unevenness = std::max(placed.unevenness, 1 - part);
    if (share.holdings.bytes == 0) {
      placed.faults += kIdleFault;
      placed.fault = "a device would hold no weights";
    }
  }

  auto fit = [&](Recomputing policy) {
    Outcome outcome = placed;
    for (auto [op, share, window] : llvm::zip(topology.devices, shares, candidate.windows)) {
      DeviceOp device = op;
      int64_t wanted =
          pins.getInFlight().value_or(wantedInFlight(candidate, share, device, window));
      bool isFixed = pins.getInFlight() || candidate.schedule != ScheduleKind::Auto;
      int64_t needed = policy == Recomputing::IfNoneFits ? 1 : std::min(wanted, share.depth);
      bool recomputes = pins.getRecompute().value_or(
          share.keeping.mostInFlight(device, wanted) <
              (isFixed || policy == Recomputing::Always ? wanted : needed) &&
          share.recomputing.bytesFor(wanted) < share.keeping.bytesFor(wanted));
      const Footprint &footprint = recomputes ? share.recomputing : share.keeping;
      int64_t inFlight =
          isFixed ? wanted : std::max<int64_t>(1, footprint.mostInFlight(device, wanted));
      double bytes = footprint.bytesFor(inFlight);
      outcome.faults += overflowFault(device.getMemory(), bytes);
      if (device.getMemory())
        outcome.missingBytes = std::max(outcome.missingBytes, bytes - *device.getMemory());
      if (outcome.missingBytes > 0)
        outcome.fault = "it does not fit";
      outcome.footprints.push_back(footprint);
      outcome.inFlight.push_back(inFlight);
      outcome.recomputes.push_back(recomputes);
    }
    return outcome;
  };

  Flow update = sketch->update();
  std::optional<Outcome> best;
  SmallVector<bool> tried;
  for (Recomputing policy :
       {Recomputing::IfNoneFits, Recomputing::IfPipelineStalls, Recomputing::Always}) {
    Outcome outcome = fit(policy);
    if (std::exchange(tried, outcome.recomputes) == outcome.recomputes)
      continue;
    std::vector<Flow> flows;
    flows.reserve(candidate.batching->buckets.size());
    Step step{listDevices(topology, outcome.inFlight), {{}}, {&update}};
    for (const Batching::Bucket &bucket : candidate.batching->buckets)
      if (bucket.count > 0)
        step.microBatches[0].insert(
            step.microBatches[0].end(), bucket.count,
            &flows.emplace_back(sketch->microBatch(bucket.scale, outcome.recomputes)));
    played += step.size();
    outcome.seconds = simulate(step);
    if (!best || outcome.beats(*best))
      best = outcome;
  }
  return *best;
}

} // namespace neb::plan
