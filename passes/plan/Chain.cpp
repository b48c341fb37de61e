#include "passes/plan/Chain.h"

using namespace mlir;

namespace neb::plan {
namespace {

/// Positions with less of the model's work than this between them compete for one cut.
constexpr double kSameWork = 1e-3;
/// Transfers overlap compute, but not wholly.
constexpr double kTrafficCharge = 2;

/// Faults and then time, summed over segments.
using Score = std::pair<double, double>;
constexpr Score kImpossible{HUGE_VAL, 0};

/// The busiest device or link sets the pace. A sum of high powers stands in for that maximum.
double pace(double time) {
  time *= time;
  time *= time;
  return time * time;
}

} // namespace

/// Dynamic programming over the segments and the positions at which they end.
class Chain::Balancer {
public:
  Balancer(const Chain &chain, const Candidate &candidate)
      : chain(chain), estimator(chain.estimator), workload(estimator.workload),
        candidate(candidate), route(*candidate.route), weightCount(workload.order.size()),
        loadsBefore(weightCount + 1) {
    std::vector<bool> isAnchored = findAnchoredNodes();
    for (auto [node, load] : llvm::enumerate(workload.on(0).loads))
      (isAnchored[node] ? anchored : loadsBefore[std::max(1, chain.levels[node])]) += load;
    for (int position = 1; position <= weightCount; ++position)
      loadsBefore[position] += loadsBefore[position - 1];
    if (endsWithHead())
      lastCut = workload.head && !isAnchored[*workload.head] ? cutBeforeHead() : weightCount;
    for (int device : llvm::SmallSetVector<int, 8>(llvm::from_range, route.devices))
      capacity += estimator.capacityOf(device);
  }

  Cuts run() {
    // For each segment, and each position at which it may end, the best way there.
    struct Way {
      Score score = kImpossible;
      int start = 0;
    };
    std::vector ways(route.size() + 1, std::vector<Way>(weightCount + 1));
    ways[0][0].score = {0, 0};
    for (int segment : llvm::seq<int>(route.size())) {
      Totals totals = totalsOf(segment);
      SmallVector<int> ends = endsOf(segment);
      bool isRelay = segment > 0 && route.choices[segment - 1].relay;
      for (int start = 0; start <= weightCount; ++start) {
        const Way &before = ways[segment][start];
        if (before.score == kImpossible)
          continue;
        double traffic = segment == 0 ? 0 : trafficAt(segment, start);
        for (const int *next = llvm::lower_bound(ends, start); next != ends.end(); ++next) {
          int end = *next;
          if (isRelay && end > start)
            break;
          Score score = isRelay ? Score() : scoreOf(segment, totals, start, end);
          score.first += before.score.first;
          score.second += before.score.second + pace(traffic) + kTrafficCharge * traffic;
          if (Way &way = ways[segment + 1][end]; score < way.score)
            way = {score, start};
        }
      }
    }
    Cuts cuts(route.size() - 1);
    for (int segment = route.size(), end = weightCount; segment-- > 1;)
      end = cuts[segment - 1] = ways[segment + 1][end].start;
    return cuts;
  }

private:
  /// Running totals for one segment's device, by position.
  struct Totals {
    /// Its time on a step, as a multiple of an even share.
    std::vector<double> time;
    std::vector<double> bytes;
    std::optional<uint64_t> memory;
    /// The segments among which the device's work is taken to be spread evenly.
    double visits = 1;
  };

  /// Whether the route comes home only for the last layer and the loss.
  bool endsWithHead() const { return route.comesHome() && route.choices.back().isOpen(); }

  /// What must run in the last segment wherever the cuts are, such as a tied head and the loss.
  std::vector<bool> findAnchoredNodes() const {
    std::vector<bool> isAnchored(workload.skeleton.nodes.size());
    if (!route.comesHome())
      return isAnchored;
    Cuts cuts(route.size() - 1, 1);
    cuts.back() = weightCount;
    Placer placer = route.placer;
    placer.cutAt(cuts);
    std::vector<int> segments = placer.place(workload.skeleton);
    for (auto [node, segment] : llvm::enumerate(segments))
      isAnchored[node] = segment + 1 == std::ssize(route);
    return isAnchored;
  }

  int cutBeforeHead() const {
    int position = llvm::min_element(workload.skeleton.nodes[*workload.head].weights)[0];
    for (const CutChoice &choice : route.choices)
      position = std::max(position, choice.pinned.value_or(-1) + 1);
    return position;
  }

  SmallVector<int> endsOf(size_t segment) const {
    while (segment + 1 < route.size() && route.choices[segment].relay)
      ++segment;
    if (segment + 1 == route.size())
      return {weightCount};
    if (std::optional<int> pinned = route.choices[segment].pinned)
      return {*pinned};
    if (lastCut && segment + 2 == route.size())
      return {*lastCut};
    SmallVector<int> ends = chain.points;
    // Where the model is too small for its devices, a segment may stay empty.
    for (const CutChoice &choice : route.choices)
      ends.push_back(choice.pinned.value_or(lastCut.value_or(weightCount)));
    llvm::sort(ends);
    ends.erase(llvm::unique(ends), ends.end());
    return ends;
  }

  /// A step's time on an evenly shared pipeline.
  double evenSeconds() const {
    return candidate.batching->microBatches * candidate.batching->meanScale() / capacity;
  }

  Totals totalsOf(int segment) const {
    int device = route.devices[segment];
    const Rates &rates = estimator.rates[device];
    double replicas = DeviceOp(route.stops[segment]).getReplicas();
    const Batching &batching = *candidate.batching;
    Totals totals{.memory = DeviceOp(route.stops[segment]).getMemory()};
    if (!(lastCut && device == route.devices.front()) &&
        llvm::none_of(route.choices, [](CutChoice choice) { return choice.relay; }))
      totals.visits = llvm::count(route.devices, device);
    const Profile &profile = workload.on(device);
    auto add = [&](const Load &load, const Holdings &holdings) {
      Work work = load.total(batching.meanScale()).times(batching.microBatches / replicas);
      work += profile.norm.times(holdings.trained);
      work += profile.update.times(holdings.trained / replicas);
      totals.time.push_back(secondsFor(rates, work) / evenSeconds());
      totals.bytes.push_back(holdings.residentBytes(replicas));
    };
    Holdings held;
    add(loadsBefore[0], held);
    for (auto [load, weight] : llvm::zip(llvm::drop_begin(loadsBefore), profile.weights))
      add(load, held += weight);
    add(anchored, {});
    return totals;
  }

  Score scoreOf(int segment, const Totals &totals, int start, int end) const {
    if (lastCut && segment + 1 == std::ssize(route))
      return {};
    // The home device's two segments count together.
    bool isHome = segment == 0 && lastCut;
    auto within = [&](const std::vector<double> &before) {
      return totals.visits * (before[end] - before[start]) +
             (isHome ? before[weightCount] - before[*lastCut] + before.back() : 0);
    };
    return {overflowFault(totals.memory, within(totals.bytes) * kRoomForActivations) +
                (end > start ? 0 : kIdleFault),
            pace(within(totals.time))};
  }

  /// The time of the link into `segment`, as a multiple of an even share.
  double trafficAt(int segment, int position) const {
    const Topology &topology = estimator.topology;
    int link = *topology.linkBetween(route.devices[segment - 1], route.devices[segment]);
    double bytes = 0;
    for (int node : chain.crossing[position])
      bytes += workload.wireBytes(node, candidate.codecs[link].forward);
    return candidate.batching->microBatches *
           sendingSeconds(topology.links[link], bytes * candidate.batching->meanScale()) /
           evenSeconds();
  }

  static constexpr double kRoomForActivations = 1.1;

  const Chain &chain;
  const Estimator &estimator;
  const Workload &workload;
  const Candidate &candidate;
  const CandidateRoute &route;
  int weightCount;
  std::vector<Load> loadsBefore;

  Load anchored;
  std::optional<int> lastCut;
  double capacity = 0;
};

Chain::Chain(const Estimator &estimator) : estimator(estimator) {
  const Workload &workload = estimator.workload;
  int weightCount = workload.order.size();
  std::vector<int> lastUse(workload.skeleton.nodes.size());
  std::vector<double> workBefore(weightCount + 1);
  for (auto [index, node] : llvm::enumerate(workload.skeleton.nodes)) {
    int level = 0;
    for (int weight : node.weights)
      level = std::max(level, weight + 1);
    for (int source : node.sources)
      level = std::max(level, levels[source]);
    for (int source : node.sources)
      lastUse[source] = std::max(lastUse[source], level);
    levels.push_back(level);
    workBefore[level] += workload.on(0).loads[index].total(1).flops;
  }
  std::partial_sum(workBefore.begin(), workBefore.end(), workBefore.begin());

  crossing.resize(weightCount + 1);
  crossingBytes.resize(weightCount + 1);
  for (auto [node, level] : llvm::enumerate(levels))
    for (int position = std::max(1, level); position < lastUse[node]; ++position) {
      crossing[position].push_back(node);
      crossingBytes[position] += workload.wireBytes(node, Codec());
    }

  // A model with few weights for its devices needs every position.
  bool isSmall = weightCount < 16 * std::ssize(estimator.topology.devices) && weightCount < 64;
  for (int position = 1, first = 0; position < weightCount; ++position) {
    if (VariableOp(workload.order[position]).getCutHere())
      marked = position;
    if (points.empty() || isSmall ||
        workBefore[position] - workBefore[first] > kSameWork * workBefore.back())
      points.push_back(first = position);
    else if (crossingBytes[position] <= crossingBytes[points.back()])
      points.back() = position;
  }
  if (!isSmall)
    dropWidePoints();
}

/// On a link of unknown speed, a slightly better balance is not worth several times the traffic.
void Chain::dropWidePoints() {
  constexpr size_t kNeighbours = 2;
  constexpr double kWide = 3.5;
  SmallVector<int> all = std::exchange(points, {});
  for (auto [index, point] : llvm::enumerate(all)) {
    auto isMuchNarrower = [&](int other) {
      return kWide * crossingBytes[other] < crossingBytes[point];
    };
    if (llvm::none_of(ArrayRef(all).take_front(index).take_back(kNeighbours), isMuchNarrower) ||
        llvm::none_of(ArrayRef(all).drop_front(index + 1).take_front(kNeighbours), isMuchNarrower))
      points.push_back(point);
  }
}

Cuts Chain::balance(const Candidate &candidate) const { return Balancer(*this, candidate).run(); }

void Chain::pinMarkedCut(CandidateRoute &route, Candidate candidate) const {
  if (!marked || llvm::any_of(route.choices, [](CutChoice choice) { return choice.pinned; }))
    return;
  candidate.route = &route;
  Cuts cuts = balance(candidate);
  std::optional<size_t> nearest;
  for (auto [index, choice] : llvm::enumerate(route.choices)) {
    bool goesOut =
        !route.stops[index + 1].getCloud() && route.devices[index + 1] != route.devices[0];
    if (choice.isOpen() && goesOut &&
        (!nearest || std::abs(cuts[index] - *marked) < std::abs(cuts[*nearest] - *marked)))
      nearest = index;
  }
  if (nearest)
    route.choices[*nearest].pinned = marked;
}

} // namespace neb::plan
