#include "passes/partition/Balance.h"

#include "passes/Cost.h"
#include "passes/compress/Codecs.h"

#include <cmath>

using namespace mlir;

namespace neb {
namespace {

/// In bits a second, for a link that states none.
constexpr double kFastBandwidth = 10e9;
/// A weight, its gradient and two moments.
constexpr int kTrainedCopies = 4;
/// Transfers overlap compute, but not wholly, and each one compressed loses a little.
constexpr double kTrafficCharge = 0.25;
/// A job lists a cloud to have it work, even where leaving it out would be faster. Each must do
/// this much of the share that its speed suggests.
constexpr double kLeastShare = 0.5;
/// The gradient of the logits spells out the labels, so the last layer should stand where they may
/// be. This outweighs any time, but yields to giving every cloud some work.
constexpr double kExposedLabelsSeconds = 1e4;
/// Far above any step's time: the price of a cloud that is idle or overfull.
constexpr double kPenaltySeconds = 1e6;

/// Scores cuts by the step time that they lead to.
class Scorer {
public:
  Scorer(const Skeleton &skeleton, const WeightOrder &order, const Route &route,
         int64_t microBatches)
      : skeleton(skeleton), route(route), microBatches(microBatches) {
    for (CloudOp cloud : route) {
      clouds.insert(cloud);
      cloudOfSegment.push_back(llvm::find(clouds, cloud) - clouds.begin());
    }
    for (VariableOp weight : order)
      weights.push_back({static_cast<double>(specOf(weight.getType()).bytes()),
                         weight.getKind() == VariableKind::Weight});
    for (const Skeleton::Node &node : skeleton.nodes)
      describe(node);
    for (CloudOp source : clouds)
      for (CloudOp target : clouds)
        paths.push_back(describePath(source, target));
  }

  double score(const Cuts &cuts) const {
    Placer placer(route, cuts, weights.size());
    std::vector<int> segments = placer.place(skeleton);
    if (segments.size() < skeleton.nodes.size())
      return HUGE_VAL;

    size_t count = clouds.size();
    std::vector<double> work(count), stored(count), traffic(count * count);
    std::vector<bool> sent((nodes.size() + weights.size()) * count);
    auto send = [&](size_t id, const Tensor &tensor, int from, int to) {
      if (from == to || sent[id * count + to])
        return;
      sent[id * count + to] = true;
      for (const Hop &hop : paths[from * count + to]) {
        traffic[hop.from * count + hop.to] += tensor.bytes * hop.forwardSeconds;
        traffic[hop.to * count + hop.from] += tensor.trained * tensor.bytes * hop.backwardSeconds;
      }
    };
    auto cloudOfWeight = [&](int weight) { return cloudOfSegment[placer.segmentOfWeight(weight)]; };

    for (auto [i, node] : llvm::enumerate(skeleton.nodes)) {
      int cloud = cloudOfSegment[segments[i]];
      work[cloud] += microBatches * seconds[i];
      for (int source : node.sources)
        send(source, nodes[source], cloudOfSegment[segments[source]], cloud);
      for (int weight : node.weights)
        send(nodes.size() + weight, weights[weight], cloudOfWeight(weight), cloud);
    }
    for (auto [i, weight] : llvm::enumerate(weights)) {
      stored[cloudOfWeight(i)] += weight.bytes * (weight.trained ? kTrainedCopies : 1);
      work[cloudOfWeight(i)] +=
          estimateMemorySeconds(weight.trained * kTrainedCopies * weight.bytes);
    }
    bool exposesLabels = head && !CloudOp(route[segments[*head]]).mayHoldData();
    return combine(work, stored, traffic) + exposesLabels * kExposedLabelsSeconds;
  }

  /// Each weight's share of the work, as a running total.
  std::vector<double> workBefore() const {
    std::vector<double> totals(weights.size() + 1);
    int latest = 0;
    for (auto [node, time] : llvm::zip(skeleton.nodes, seconds)) {
      for (int weight : node.weights)
        latest = std::max(latest, weight + 1);
      totals[latest] += time;
    }
    std::partial_sum(totals.begin(), totals.end(), totals.begin());
    return totals;
  }

private:
  struct Tensor {
    double bytes;
    bool trained; ///< It has a gradient.
  };
  /// One link of a path, with what a byte of each micro-batch adds to a step.
  struct Hop {
    size_t from, to;
    double forwardSeconds, backwardSeconds;
  };

  void describe(const Skeleton::Node &node) {
    bool toInputs = llvm::any_of(node.sources, [&](int source) { return nodes[source].trained; });
    bool toWeights =
        llvm::any_of(node.weights, [&](int weight) { return weights[weight].trained; });
    double bytes = node.op->getNumResults() ? bytesOf(node.op->getResult(0)) : 0;
    if (isa<MatmulOp>(node.op) && !node.weights.empty())
      head = nodes.size();
    nodes.push_back({bytes, toInputs || toWeights});
    // A gradient costs about as much as the op, and an op without weights has two to find.
    int gradients = node.weights.empty() ? 2 * toInputs : toInputs + toWeights;
    seconds.push_back(estimateThreadSeconds(node.op) * (1 + gradients));
  }

  SmallVector<Hop> describePath(CloudOp source, CloudOp target) const {
    SmallVector<Hop> hops;
    auto indexOf = [&](CloudOp cloud) -> size_t {
      return llvm::find(clouds, cloud) - clouds.begin();
    };
    Route path = findPath(source, target);
    for (size_t i = 1; i < path.size(); ++i) {
      LinkOp link = findLink(path[i - 1], path[i]);
      double perByte = microBatches * 8 / link.getBandwidth().value_or(kFastBandwidth);
      if (llvm::is_contained(clouds, path[i - 1]) && llvm::is_contained(clouds, path[i]))
        hops.push_back({indexOf(path[i - 1]), indexOf(path[i]),
                        perByte * estimateRatio(codecOf(link, Phase::Forward)),
                        perByte * estimateRatio(codecOf(link, Phase::InputGradient))});
    }
    return hops;
  }

  /// The busiest cloud or link sets the pace. A high power stands in for the maximum, so that
  /// relieving the second busiest also counts as progress.
  double combine(ArrayRef<double> work, ArrayRef<double> stored, ArrayRef<double> traffic) const {
    constexpr int kPower = 8;
    double powers = 0, charges = 0, allSpeed = 0;
    for (CloudOp cloud : clouds)
      allSpeed += speedOf(cloud);
    double evenSeconds = std::reduce(work.begin(), work.end()) / allSpeed;
    for (auto [i, cloud] : llvm::enumerate(clouds)) {
      double busy = work[i] / speedOf(cloud);
      powers += std::pow(busy, kPower);
      charges += kPenaltySeconds * std::max(0.0, kLeastShare - busy / evenSeconds);
      std::optional<uint64_t> memory = CloudOp(cloud).getMemory();
      if (stored[i] == 0)
        charges += kPenaltySeconds;
      else if (memory && stored[i] > *memory)
        charges += kPenaltySeconds * stored[i] / *memory;
    }
    for (double time : traffic) {
      powers += std::pow(time, kPower);
      charges += kTrafficCharge * time;
    }
    return std::pow(powers, 1.0 / kPower) + charges;
  }

  const Skeleton &skeleton;
  const Route &route;
  int64_t microBatches;
  llvm::SetVector<CloudOp> clouds;
  std::vector<int> cloudOfSegment;
  std::vector<Tensor> nodes, weights;
  std::vector<double> seconds;
  std::optional<size_t> head; ///< The node of the last product with a weight.
  std::vector<SmallVector<Hop>> paths;
};

/// A relay's cut is that of the segment after it, so it gets no weights.
void closeRelays(Cuts &cuts, ArrayRef<CutChoice> choices, int weightCount) {
  for (size_t i = cuts.size(); i-- > 0;)
    if (choices[i].relay)
      cuts[i] = i + 1 < cuts.size() ? cuts[i + 1] : weightCount;
}

/// Gives each cloud's first visit a share of the work in step with its speed.
Cuts firstGuess(ArrayRef<double> workBefore, const Route &route, ArrayRef<CutChoice> choices) {
  SmallVector<double> speeds;
  for (auto [i, cloud] : llvm::enumerate(route))
    speeds.push_back(llvm::is_contained(ArrayRef(route).take_front(i), cloud) ? 0 : speedOf(cloud));
  std::partial_sum(speeds.begin(), speeds.end(), speeds.begin());

  Cuts cuts;
  int weightCount = workBefore.size() - 1;
  for (auto [i, choice] : llvm::enumerate(choices)) {
    double share = workBefore.back() * (speeds[i] / speeds.back());
    int guess = llvm::upper_bound(workBefore, share) - workBefore.begin();
    guess = std::min(std::max(guess, cuts.empty() ? 0 : cuts.back() + 1), weightCount);
    for (const CutChoice &later : choices.drop_front(i))
      guess = std::min(guess, later.pinned.value_or(guess));
    cuts.push_back(choice.pinned.value_or(guess));
  }
  closeRelays(cuts, choices, weightCount);
  return cuts;
}

} // namespace

Cuts balanceCuts(const Skeleton &skeleton, const WeightOrder &order, const Route &route,
                 ArrayRef<CutChoice> choices, int64_t microBatches) {
  Scorer scorer(skeleton, order, route, microBatches);
  Cuts best = firstGuess(scorer.workBefore(), route, choices);
  double bestScore = scorer.score(best);
  int weightCount = order.size();
  // Tries the open cuts from `first` to `last` at every distance from where they are.
  auto slide = [&](size_t first, size_t last) {
    const Cuts start = best;
    for (int shift = -start[first]; start[last] + shift <= weightCount; ++shift) {
      Cuts trial = start;
      for (size_t i = first; i <= last; ++i)
        trial[i] += choices[i].pinned ? 0 : shift;
      closeRelays(trial, choices, weightCount);
      if (trial == start || !llvm::is_sorted(trial))
        continue;
      if (double score = scorer.score(trial); score < bestScore)
        std::tie(best, bestScore) = std::tie(trial, score);
    }
  };
  auto open = llvm::filter_to_vector(
      llvm::seq(choices.size()), [&](size_t i) { return !choices[i].pinned && !choices[i].relay; });
  for (Cuts before; before != best;) {
    before = best;
    // Moving neighbours together passes work through a cloud that is itself just right.
    for (size_t span = 0; span < std::min<size_t>(open.size(), 2); ++span)
      for (size_t first = open.size() - span; first-- > 0;)
        slide(open[first], open[first + span]);
  }
  return best;
}

} // namespace neb
