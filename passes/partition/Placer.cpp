#include "passes/partition/Placer.h"

#include "ir/Indices.h"
#include "passes/Passes.h"
#include "support/Names.h"

using namespace mlir;

namespace neb {
namespace {

/// The nodes and weights behind a value.
struct Needs {
  llvm::SmallSetVector<int, 4> sources;
  llvm::SmallSetVector<Operation *, 2> weights;
};

/// A device that passes the data on sees it too.
bool dataMayReach(const Topology &topology, const Route &route, int64_t segment) {
  for (int64_t at = 0; DeviceOp(route[at]).mayHoldData();
       at = nextHop(topology, route, at, segment))
    if (route[at] == route[segment])
      return true;
  return false;
}

/// Moves a view to the segment that reads it, if the tensor behind it is sent there anyway.
void deferViews(ArrayRef<Skeleton::Node> nodes, MutableArrayRef<int> segments) {
  auto isPlainView = [&](int index) {
    const Skeleton::Node &node = nodes[index];
    return isView(node.op) && node.sources.size() == 1 && node.rawInputs.empty();
  };
  std::vector<llvm::SmallSetVector<int, 2>> readIn(nodes.size());
  for (auto [index, node] : llvm::enumerate(nodes))
    if (!isPlainView(index))
      for (int source : node.sources)
        readIn[source].insert(segments[index]);

  for (int index : llvm::reverse(llvm::seq<int>(nodes.size()))) {
    if (!isPlainView(index))
      continue;
    int whole = index;
    while (isPlainView(whole))
      whole = nodes[whole].sources.front();
    if (readIn[index].size() == 1 && readIn[whole].contains(readIn[index].front()))
      segments[index] = readIn[index].front();
    readIn[nodes[index].sources.front()].insert(segments[index]);
  }
}

} // namespace

Skeleton::Skeleton(GraphOp graph, const SymbolTable &symbols, WeightOrder &order) {
  Provenance provenance(graph, symbols);
  DenseMap<Operation *, Needs> needsOf;
  DenseMap<Operation *, int> positions;
  for (auto [position, weight] : llvm::enumerate(order))
    positions[weight] = position;

  for (Operation &op : *graph.getBody()) {
    Needs needs;
    Inputs rawInputs;
    for (Value operand : op.getOperands()) {
      const Needs &inherited = needsOf[operand.getDefiningOp()];
      needs.sources.insert_range(inherited.sources);
      needs.weights.insert_range(inherited.weights);
      addInputs(rawInputs, provenance[operand].rawInputs());
    }
    Origin origin = op.getNumResults() ? provenance[op.getResult(0)] : Origin();
    bool isNode = isa<InputOp, OutputOp>(op) || (origin.data && origin.learned) ||
                  (!needs.weights.empty() && !isView(&op));
    if (!isNode) {
      if (auto read = dyn_cast<ReadOp>(op); read && origin.learned)
        needs.weights.insert(symbols.lookup(read.getVariable()));
      needsOf[&op] = std::move(needs);
      continue;
    }

    needsOf[&op].sources.insert(nodes.size());
    Node &node = nodes.emplace_back(Node{&op, llvm::to_vector(needs.sources), {}, rawInputs});
    for (Operation *weight : needs.weights) {
      node.weights.push_back(positions.try_emplace(weight, order.size()).first->second);
      order.insert(cast<VariableOp>(weight));
    }
  }
}

Placer::Placer(Route devices, size_t weightCount)
    : route(std::move(devices)), weightSegments(weightCount), settled(weightCount) {
  Topology topology(route.front()->getParentOfType<ModuleOp>());
  for (int64_t segment : llvm::seq<int64_t>(route.size()))
    mayHoldData.push_back(dataMayReach(topology, route, segment));
}

void Placer::cutAt(const Cuts &cuts) {
  settled.assign(settled.size(), false);
  for (auto [weight, segment] : llvm::enumerate(weightSegments))
    segment = llvm::upper_bound(cuts, static_cast<int>(weight)) - cuts.begin();
}

std::vector<int> Placer::place(const Skeleton &skeleton) {
  std::vector<int> segments;
  for (const Skeleton::Node &node : skeleton.nodes) {
    int earliest = isa<OutputOp>(node.op) && !checksIndex(node.op) ? route.size() - 1 : 0;
    if (auto input = dyn_cast<InputOp>(node.op))
      earliest = segmentOf(input);
    for (int source : node.sources)
      earliest = std::max(earliest, segments[source]);
    for (int weight : node.weights)
      earliest = std::max(earliest, weightSegments[weight]);
    if (auto cloud = node.op->getAttrOfType<StringAttr>(kStartsInAttr)) {
      auto isThere = [&](DeviceOp stop) { return stop.getCloudName() == cloud; };
      if (const DeviceOp *own = std::find_if(route.begin() + earliest, route.end(), isThere);
          own != route.end())
        earliest = own - route.begin();
    }
    std::optional<int> segment = findSegment(node, earliest);
    if (!segment)
      return segments;
    segments.push_back(*segment);
    for (int weight : node.weights)
      if (!settled[weight]) {
        settled[weight] = true;
        weightSegments[weight] = *segment;
      }
  }
  deferViews(skeleton.nodes, segments);
  return segments;
}

int Placer::segmentOf(InputOp input) const {
  std::optional<StringRef> owner = input.getOwnerName();
  auto isOwner = [&](DeviceOp device) { return !owner || device.getName() == owner; };
  return llvm::find_if(route, isOwner) - route.begin();
}

bool Placer::mayReach(InputOp input, int segment) const {
  if (!input.getHolders())
    return mayHoldData[segment];
  // It stays on a device that the route comes back to, and else is passed along the route.
  int start = segmentOf(input);
  return route[start] == route[segment] ||
         llvm::all_of(llvm::seq_inclusive(start, std::max(start, segment)),
                      [&](int at) { return input.mayBeOn(route[at]); });
}

std::optional<int> Placer::findSegment(const Skeleton::Node &node, int earliest) const {
  // A tied weight is sent or copied only if no later segment is on its device.
  std::optional<int> apart;
  for (int segment = earliest; segment < std::ssize(route); ++segment) {
    if (!llvm::all_of(node.rawInputs, [&](InputOp input) { return mayReach(input, segment); }))
      continue;
    if (llvm::all_of(node.weights, [&](int weight) {
          return !settled[weight] || route[weightSegments[weight]] == route[segment];
        }))
      return segment;
    apart = apart.value_or(segment);
  }
  return apart;
}

LogicalResult reportStrandedData(const Skeleton::Node &node, const Route &route, Location loc) {
  DeviceOp first = route.front(), last = route.back();
  const InputOp *barred =
      llvm::find_if(node.rawInputs, [&](InputOp input) { return !input.mayBeOn(last); });
  InputOp input = barred == node.rawInputs.end() ? node.rawInputs.back() : *barred;
  if (input.getHolders())
    return emitError(loc) << "cloud \"" << last.getCloudName() << "\" needs \"" << input.getName()
                          << "\", or what follows from it without a weight, but that data may not "
                          << "go there; add the clouds on the way to its share_with";
  return emitError(loc) << "the route ends in cloud \"" << last.getCloudName()
                        << "\", which needs \"" << input.getName()
                        << "\", but the data may not go there; end the route in \""
                        << first.getName() << "\", or add the clouds on the way to share_with";
}

FailureOr<int> findCut(StringRef pattern, const WeightOrder &order, int start, Location loc) {
  auto names = llvm::map_to_vector(order, [](VariableOp weight) { return weight.getName().str(); });
  auto fits = [&](const std::string &name) { return matchesPattern(pattern, name); };
  auto *found = std::find(names.begin() + start, names.end(), pattern);
  if (found == names.end())
    found = std::find_if(names.begin() + start, names.end(), fits);
  if (found != names.end())
    return static_cast<int>(found - names.begin());
  if (llvm::any_of(names, fits))
    return emitError(loc) << "cut \"" << pattern << "\" selects no weight after the cut before it; "
                          << "list the cuts in the order in which the model uses its weights";
  return emitError(loc) << "cut \"" << pattern << "\" selects no weight"
                        << suggestNearest(pattern, names);
}

} // namespace neb
