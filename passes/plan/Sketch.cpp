#include "passes/plan/Sketch.h"

#include "passes/schedule/Priorities.h"

using namespace mlir;

namespace neb::plan {
namespace {

/// Encoding or decoding a tensor costs about this many passes over it.
constexpr double kCodecPasses = 4;

} // namespace

std::optional<Sketch> Sketch::of(const Candidate &candidate, const Estimator &estimator) {
  const Workload &workload = estimator.workload;
  Placer placer = candidate.tour->placer;
  placer.cutAt(candidate.cuts);
  std::vector<int> places = placer.place(workload.skeleton);
  if (places.size() < workload.skeleton.nodes.size())
    return std::nullopt;

  Sketch sketch(candidate, estimator);
  for (auto [index, node] : llvm::enumerate(workload.skeleton.nodes)) {
    int place = places[index];
    sketch.segments[place].load += workload.loads[index];
    for (int source : node.sources)
      if (places[source] != place)
        sketch.sendNode(source, places[source], place);
    for (int weight : node.weights)
      if (placer.segmentOfWeight(weight) < place)
        sketch.sendWeight(weight, placer.segmentOfWeight(weight), place);
  }
  for (auto [weight, holdings] : llvm::enumerate(workload.weights))
    sketch.segments[placer.segmentOfWeight(weight)].holdings += holdings;
  sketch.exposesLabels =
      workload.head && !CloudOp(candidate.tour->route[places[*workload.head]]).mayHoldData();
  return sketch;
}

void Sketch::cross(int tensor, int from, int to, function_ref<void(Crossing &)> visit) {
  const Tour &tour = *candidate.tour;
  while (tour.clouds[from] != tour.clouds[to]) {
    int hop = tour.hop(from, to);
    auto [arrival, isNew] = arrivals.try_emplace({tensor, tour.clouds[hop]}, hop);
    if (isNew) {
      Crossing &crossing = crossings[{from, hop}];
      crossing.link = estimator.topology.linkBetween(tour.clouds[from], tour.clouds[hop]);
      visit(crossing);
    }
    from = hop;
  }
  if (from != to)
    visit(crossings[{from, to}]);
}

void Sketch::sendNode(int node, int from, int to) {
  const Workload &workload = estimator.workload;
  bool hasGradient = workload.hasGradient[node];
  segments[to].returnsGradients |= hasGradient;
  double whole = workload.wireBytes(node, Codec());
  cross(node, from, to, [&](Crossing &crossing) {
    crossing.hasGradient |= hasGradient;
    if (!crossing.link)
      return;
    const CodecPair &codecs = candidate.codecs[*crossing.link];
    double sent = workload.wireBytes(node, codecs.forward);
    crossing.forwardBytes += sent;
    crossing.backwardBytes += hasGradient ? workload.wireBytes(node, codecs.backward) : 0;
    crossing.codedBytes += sent < whole ? whole : 0;
  });
}

void Sketch::sendWeight(int weight, int from, int to) {
  if (candidate.tour->clouds[from] == candidate.tour->clouds[to])
    return;
  const Holdings &holdings = estimator.workload.weights[weight];
  cross(-1 - weight, from, to, [&](Crossing &crossing) {
    crossing.weightBytes += holdings.trained + holdings.frozen;
    crossing.hasGradient |= holdings.trained > 0;
  });
}

bool Sketch::defers(int segment, bool recomputes) const {
  return defersWeightGradients(candidate.schedule, recomputes) &&
         segments[segment].returnsGradients;
}

/// Returns the activity that the receiver waits for.
int Sketch::addMessage(Flow &flow, const Crossing &crossing, int from, int to, double bytes,
                       int source) const {
  if (!crossing.link)
    return source;
  const Topology &topology = estimator.topology;
  LinkOp link = topology.links[*crossing.link];
  flow.push_back(
      {.lane = topology.laneOf(candidate.tour->clouds[from], candidate.tour->clouds[to]),
       .seconds = candidate.congestion * sendingSeconds(link, bytes + crossing.weightBytes),
       .latency = latencyOf(link),
       .needs = {source}});
  return static_cast<int>(flow.size()) - 1;
}

Flow Sketch::microBatch(double scale, ArrayRef<bool> recomputes) const {
  int count = segments.size();
  std::vector<Work> coding(count);
  for (const auto &[ends, crossing] : crossings)
    for (int end : {ends.first, ends.second})
      coding[end].bytes += kCodecPasses * crossing.codedBytes;

  Flow flow;
  auto addStage = [&](int segment, Phase phase, const Work &work, ArrayRef<int> needs) {
    int cloud = candidate.tour->clouds[segment];
    int stagesAfter = phase == Phase::Forward ? count - segment : segment;
    flow.push_back({.cloud = cloud,
                    .seconds = estimator.rates[cloud].secondsFor(work.scaled(scale)),
                    .priority = priorityOf(candidate.schedule, phase, stagesAfter, count + 1),
                    .yields = yields(candidate.schedule, phase),
                    .needs = llvm::to_vector<2>(needs)});
    return static_cast<int>(flow.size()) - 1;
  };
  std::vector<SmallVector<int>> ahead(count), behind(count);
  for (int segment = 0; segment < count; ++segment) {
    int stage = addStage(segment, Phase::Forward,
                         Work(segments[segment].load.forward) += coding[segment], ahead[segment]);
    behind[segment].push_back(stage);
    for (const auto &[ends, crossing] : crossings)
      if (ends.first == segment)
        ahead[ends.second].push_back(
            addMessage(flow, crossing, segment, ends.second, crossing.forwardBytes * scale, stage));
  }
  for (int segment = count; segment-- > 0;) {
    const Load &load = segments[segment].load;
    bool again = recomputes[candidate.tour->clouds[segment]], later = defers(segment, again);
    Work work = Work(load.inputGradient) += coding[segment];
    work += again ? load.forward : Work();
    work += later ? Work() : load.weightGradient;
    Phase phase = segments[segment].returnsGradients ? Phase::InputGradient : Phase::WeightGradient;
    int stage = addStage(segment, phase, work, behind[segment]);
    if (later)
      addStage(segment, Phase::WeightGradient, load.weightGradient, stage);
    for (const auto &[ends, crossing] : crossings)
      if (ends.second == segment && crossing.hasGradient)
        behind[ends.first].push_back(
            addMessage(flow, crossing, segment, ends.first, crossing.backwardBytes * scale, stage));
  }
  return flow;
}

Flow Sketch::update() const {
  const Topology &topology = estimator.topology;
  llvm::MapVector<int, Holdings> holdings;
  for (auto [cloud, segment] : llvm::zip(candidate.tour->clouds, segments))
    holdings[cloud] += segment.holdings;
  auto secondsOf = [&](int cloud, const Work &work) {
    CloudOp op = topology.clouds[cloud];
    return estimator.rates[cloud].secondsFor(work) / op.getReplicas() +
           exchangeSeconds(op, holdings[cloud].trained);
  };

  Flow flow;
  llvm::MapVector<int, SmallVector<int, 2>> normsOfSites;
  for (const auto &[cloud, held] : holdings) {
    normsOfSites[topology.siteOf(cloud)].push_back(flow.size());
    flow.push_back({.cloud = cloud, .seconds = secondsOf(cloud, Workload::normWork(held))});
  }
  for (int site : llvm::make_first_range(normsOfSites)) {
    SmallVector<int, 2> norms;
    for (const auto &[sender, stages] : normsOfSites) {
      SmallVector<int> path = topology.findPath(sender, site);
      norms.push_back(flow.size());
      Activity &message = flow.emplace_back(Activity{.needs = stages});
      for (auto [from, to] : llvm::zip(path, llvm::drop_begin(path)))
        message.latency += latencyOf(topology.links[*topology.linkBetween(from, to)]);
    }
    for (const auto &[cloud, held] : holdings)
      if (topology.siteOf(cloud) == site)
        flow.push_back({.cloud = cloud,
                        .seconds = secondsOf(cloud, estimator.workload.updateWork(held)),
                        .needs = norms});
  }
  return flow;
}

} // namespace neb::plan
