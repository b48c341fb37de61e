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
  Placer placer = candidate.route->placer;
  placer.cutAt(candidate.cuts);
  std::vector<int> places = placer.place(workload.skeleton);
  if (places.size() < workload.skeleton.nodes.size())
    return std::nullopt;

  Sketch sketch(candidate, estimator);
  DenseSet<std::pair<int, int>> tied;
  for (auto [index, node] : llvm::enumerate(workload.skeleton.nodes)) {
    int place = places[index];
    const Profile &profile = sketch.profileOf(place);
    sketch.segments[place].load += profile.loads[index];
    std::vector<ForwardPoint> &points = sketch.points[place];
    ForwardPoint point = profile.points[index];
    point.savedBytes += points.empty() ? 0 : points.back().savedBytes;
    points.push_back(point);
    sketch.overhangs[place].push_back(profile.overhangs[index]);
    for (int source : node.sources)
      if (places[source] != place)
        sketch.sendNode(source, places[source], place);
    for (int weight : node.weights)
      if (placer.segmentOfWeight(weight) < place && tied.insert({weight, place}).second)
        sketch.sendWeight(weight, placer.segmentOfWeight(weight), place);
  }
  for (int weight : llvm::seq<int>(workload.order.size())) {
    int place = placer.segmentOfWeight(weight);
    sketch.segments[place].holdings += sketch.profileOf(place).weights[weight];
  }
  for (auto [first, last, bytes] : sketch.profileOf(0).shared)
    if (places[first] != places[last])
      sketch.segments[places[first]].load.savedBytes += bytes;
  sketch.exposesLabels =
      workload.head && !DeviceOp(candidate.route->stops[places[*workload.head]]).mayHoldData();
  return sketch;
}

void Sketch::cross(int tensor, int from, int to,
                   function_ref<void(Crossing &, Segment &, Segment &)> visit) {
  const CandidateRoute &route = *candidate.route;
  while (route.devices[from] != route.devices[to]) {
    int hop = route.hop(from, to);
    auto [arrival, isNew] = arrivals.try_emplace({tensor, route.devices[hop]}, hop);
    if (isNew) {
      Crossing &crossing = crossings[{from, hop}];
      crossing.link = estimator.topology.linkBetween(route.devices[from], route.devices[hop]);
      crossing.isWithinCloud = estimator.topology.cloudOf(route.devices[from]) ==
                               estimator.topology.cloudOf(route.devices[hop]);
      visit(crossing, segments[from], segments[hop]);
    }
    from = hop;
  }
  if (from != to)
    visit(crossings[{from, to}], segments[from], segments[to]);
}

void Sketch::sendNode(int node, int from, int to) {
  const Workload &workload = estimator.workload;
  bool hasGradient = workload.hasGradient[node];
  segments[to].returnsGradients |= hasGradient;
  double whole = workload.wireBytes(node, Codec());
  cross(node, from, to, [&](Crossing &crossing, Segment &sender, Segment &receiver) {
    crossing.hasGradient |= hasGradient;
    if (!crossing.link)
      return;
    const CodecPair &codecs = candidate.codecs[*crossing.link];
    double sent = workload.wireBytes(node, codecs.forward);
    crossing.forwardBytes += sent;
    crossing.backwardBytes += hasGradient ? workload.wireBytes(node, codecs.backward) : 0;
    crossing.codedBytes += sent < whole ? whole : 0;
    // Codes take a byte each until they are packed.
    double held = sent < whole ? std::max(sent, whole / 4)
                               : bytesOf(workload.skeleton.nodes[node].op->getResult(0));
    // A link that adapts has room for the tensor in `f32`, and for its codes.
    if (double least = workload.wireBytes(node, safeCodecs().back().forward);
        LinkOp(estimator.topology.links[*crossing.link]).getAdapts() && least < whole)
      held = 5.0 * sizeOf(workload.skeleton.nodes[node].op->getResult(0));
    receiver.receivedBytes += held;
    auto room = crossing.isWithinCloud ? &Segment::copyBytes : &Segment::messageBytes;
    sender.*room += held;
    for (Segment *end : {&sender, &receiver})
      end->*room += held * hasGradient + (workload.evaluates ? std::min(held, whole) : 0);
  });
}

void Sketch::sendWeight(int weight, int from, int to) {
  const Holdings &holdings = profileOf(from).weights[weight];
  // Each segment adds the weight's gradient to an accumulator of its own.
  if (candidate.route->devices[from] == candidate.route->devices[to]) {
    segments[to].holdings.replicated += holdings.trained;
    return;
  }
  if (holdings.trained == 0) {
    if (arrivals.try_emplace({-1 - weight, candidate.route->devices[to]}, to).second)
      segments[to].holdings += profileOf(to).weights[weight];
    return;
  }
  cross(-1 - weight, from, to, [&](Crossing &crossing, Segment &sender, Segment &receiver) {
    crossing.weightBytes += holdings.bytes;
    for (Segment *end : {&sender, &receiver})
      end->messageBytes += holdings.bytes + holdings.trained;
    crossing.hasGradient = true;
  });
}

Sketch::Stretches Sketch::stretchesOf(int segment, int64_t inFlight) const {
  ArrayRef<ForwardPoint> own = points[segment];
  Stretches stretches;
  double start = 0;
  SmallVector<size_t> ends = chooseCheckpoints(own, profileOf(segment).boundaryBytes, inFlight);
  for (auto [index, point, overhang] : llvm::enumerate(own, overhangs[segment])) {
    stretches.workingBytes = std::max(stretches.workingBytes, point.savedBytes - start + overhang);
    if (llvm::is_contained(ends, index)) {
      stretches.keptBytes += point.aliveBytes;
      start = point.savedBytes;
    }
  }
  return stretches;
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
      {.lane = topology.laneOf(candidate.route->devices[from], candidate.route->devices[to]),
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
    int device = candidate.route->devices[segment];
    int stagesAfter = phase == Phase::Forward ? count - segment : segment;
    flow.push_back({.device = device,
                    .seconds = secondsFor(estimator.rates[device], work.scaled(scale)),
                    .priority = priorityOf(candidate.schedule, phase, stagesAfter, count + 1),
                    .yields = yields(candidate.schedule, phase),
                    .needs = needs.vec()});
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
    bool again = recomputes[candidate.route->devices[segment]], later = defers(segment, again);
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
  for (auto [device, segment] : llvm::zip(candidate.route->devices, segments))
    holdings[device] += segment.holdings;
  // Each replica finds the whole norm, and updates its own slice.
  auto secondsOf = [&](int device, Phase phase) {
    DeviceOp op = topology.devices[device];
    const Profile &profile = estimator.workload.on(device);
    double trained = holdings[device].trained;
    Work work = phase == Phase::Norm ? profile.norm.times(trained)
                                     : profile.update.times(trained / op.getReplicas());
    return secondsFor(estimator.rates[device], work) + exchangeSeconds(op, trained);
  };

  Flow flow;
  llvm::MapVector<int, std::vector<int>> normsOfClouds;
  for (const auto &[device, held] : holdings) {
    normsOfClouds[topology.cloudOf(device)].push_back(flow.size());
    flow.push_back({.device = device, .seconds = secondsOf(device, Phase::Norm)});
  }
  for (int cloud : llvm::make_first_range(normsOfClouds)) {
    std::vector<int> norms;
    for (const auto &[sender, stages] : normsOfClouds) {
      SmallVector<int> path = topology.findPath(sender, cloud);
      norms.push_back(flow.size());
      Activity &message = flow.emplace_back(Activity{.needs = stages});
      for (auto [from, to] : llvm::zip(path, llvm::drop_begin(path)))
        message.latency += latencyOf(topology.links[*topology.linkBetween(from, to)]);
    }
    for (const auto &[device, held] : holdings)
      if (topology.cloudOf(device) == cloud)
        flow.push_back(
            {.device = device, .seconds = secondsOf(device, Phase::Update), .needs = norms});
  }
  return flow;
}

std::vector<Device> listDevices(const Topology &topology, ArrayRef<int64_t> inFlight) {
  std::vector<Device> devices;
  for (auto [index, device] : llvm::enumerate(topology.devices))
    devices.push_back({topology.cloudOf(index), DeviceOp(device).getReplicas(), inFlight[index]});
  return devices;
}

} // namespace neb::plan
