#include "passes/plan/Routes.h"

#include <llvm/ADT/StringExtras.h>

using namespace mlir;

namespace neb::plan {
namespace {

using Devices = SmallVector<int>;

/// Every order of five clouds is tried. Of more, only the most promising are.
constexpr size_t kMostOrders = 24;
/// Trying a route costs in step with its length, so long ones get fewer tries.
constexpr size_t kMostSegmentsTried = 144;
/// Links are compared by the time that this much takes over them.
constexpr double kTypicalBytes = 1e6;

class RouteBuilder {
public:
  RouteBuilder(const Topology &topology, const Workload &workload)
      : topology(topology), workload(workload) {
    for (auto [index, device] : llvm::enumerate(topology.devices)) {
      if (!DeviceOp(device).getCloud())
        clouds.push_back(index);
      if (DeviceOp(device).getAccess() == DataAccess::Owner)
        owner = index;
    }
  }

  /// Chains of links from the owner through all clouds, by a beam search on the links' times.
  std::vector<Devices> orderClouds() const {
    std::vector<Devices> beam{{owner}};
    for (size_t round = 1; round < clouds.size(); ++round) {
      std::vector<Devices> longer;
      for (const Devices &order : beam) {
        auto left = llvm::filter_to_vector(
            clouds, [&](int cloud) { return !llvm::is_contained(order, cloud); });
        if (left.empty())
          longer.push_back(order);
        for (int cloud : left)
          if (Devices next = extend(order, cloud); !llvm::is_contained(longer, next))
            longer.push_back(next);
      }
      std::ranges::stable_sort(longer, {}, [&](const Devices &order) { return timeOf(order); });
      longer.resize(std::min(longer.size(), kMostOrders));
      beam = std::move(longer);
    }
    return beam;
  }

  /// Always to the nearest cloud that is left, and of those to the first listed.
  Devices listedOrder() const {
    for (Devices order{owner};;) {
      Devices nearest;
      for (int cloud : clouds)
        if (Devices next = extend(order, cloud);
            !llvm::is_contained(order, cloud) && (nearest.empty() || next.size() < nearest.size()))
          nearest = next;
      if (nearest.empty())
        return order;
      order = nearest;
    }
  }

  Devices extend(Devices order, int cloud) const {
    llvm::append_range(order, llvm::drop_begin(topology.findPath(order.back(), cloud)));
    return order;
  }

  /// The first visit to a cloud goes through all its devices.
  CandidateRoute through(const Devices &order) const {
    Devices devices;
    for (int cloud : order) {
      bool isFirst = !llvm::is_contained(devices, cloud);
      for (int device : llvm::seq<int>(topology.devices.size()))
        if (isFirst ? topology.cloudOf(device) == cloud : device == cloud)
          devices.push_back(device);
    }
    return {topology, devices, workload.order.size()};
  }

  /// Comes home at the end if the data or a tied weight needs that, or the job has a cut for it.
  /// A frozen weight does not need it, but the way home spares a second copy.
  CandidateRoute complete(const Devices &order, size_t pinnedCuts = 0,
                          bool copiesFrozen = true) const {
    CandidateRoute route = through(order);
    if (route.size() == 1 || (pinnedCuts < order.size() && !meetsHomeAgain(route, copiesFrozen)))
      return route;
    Devices devices = route.devices;
    llvm::append_range(devices, llvm::drop_begin(topology.findPath(devices.back(), owner)));
    return {topology, devices, workload.order.size()};
  }

  /// With each open cut as early as it can be, whatever must meet the data or a weight again shows.
  Placer placeEarliest(const CandidateRoute &route, std::vector<int> &segments) const {
    Placer placer = route.placer;
    Cuts cuts;
    for (const CutChoice &choice : route.choices)
      cuts.push_back(choice.pinned.value_or(cuts.empty() ? 1 : cuts.back()));
    llvm::sort(cuts);
    placer.cutAt(cuts);
    segments = placer.place(workload.skeleton);
    return placer;
  }

  Devices clouds;
  int owner = 0;

private:
  double timeOf(const Devices &order) const {
    double seconds = 0;
    for (auto [from, to] : llvm::zip(order, llvm::drop_begin(order))) {
      LinkOp link = topology.links[*topology.linkBetween(from, to)];
      seconds += sendingSeconds(link, kTypicalBytes) + latencyOf(link);
    }
    return seconds;
  }

  bool meetsHomeAgain(const CandidateRoute &route, bool copiesFrozen) const {
    std::vector<int> segments;
    Placer placer = placeEarliest(route, segments);
    return segments.size() < workload.skeleton.nodes.size() ||
           llvm::any_of(
               llvm::zip(workload.skeleton.nodes, segments),
               [&](auto placed) {
                 auto [node, segment] = placed;
                 return llvm::any_of(node.weights, [&](int weight) {
                   bool trains =
                       VariableOp(workload.order[weight]).getKind() == VariableKind::Weight;
                   return placer.segmentOfWeight(weight) != segment && (trains || !copiesFrozen);
                 });
               });
  }

  const Topology &topology;
  const Workload &workload;
};

/// A device that is met again before the end only passes tensors on.
void markRelays(CandidateRoute &route) {
  for (size_t segment = 1; segment + 1 < route.size(); ++segment)
    route.choices[segment - 1].relay =
        llvm::is_contained(ArrayRef(route.devices).take_front(segment), route.devices[segment]);
}

/// The job's cuts go to the segments in order. Unless there is one for each, they pass over relays
/// and over the cuts among a cloud's devices.
LogicalResult pinCuts(RouteOp op, ArrayRef<Attribute> patterns, const WeightOrder &order,
                      CandidateRoute &route) {
  if (patterns.size() >= route.size())
    return emitError(op.getLoc()) << "there are " << patterns.size() << " cuts, but a route of "
                                  << route.size() << " segments has room for " << route.size() - 1;
  bool isComplete = patterns.size() + 1 == route.size();
  if (!op.getDevices() && !isComplete)
    markRelays(route);
  int start = 0;
  for (auto [choice, device] : llvm::zip(route.choices, llvm::drop_begin(route.stops))) {
    if (choice.relay || patterns.empty() || (device.getCloud() && !isComplete))
      continue;
    StringRef pattern = cast<StringAttr>(patterns.consume_front());
    choice.relay = pattern.empty();
    if (choice.relay)
      continue;
    FailureOr<int> position = findCut(pattern, order, start, op.getLoc());
    if (failed(position))
      return failure();
    start = *position;
    choice.pinned = start++;
  }
  return success();
}

FailureOr<CandidateRoute> readPinnedRoute(RouteOp op, const Topology &topology,
                                          const RouteBuilder &builder) {
  FailureOr<Route> route = readRoute(op->getParentOfType<ModuleOp>());
  if (failed(route))
    return failure();
  auto order =
      llvm::map_to_vector(*route, [&](DeviceOp device) { return topology.indexOf(device); });
  if (order.front() != builder.owner)
    return emitError(op.getLoc()) << "the route must start in cloud \""
                                  << DeviceOp(topology.devices[builder.owner]).getName()
                                  << "\", which owns the data";
  return builder.through(order);
}

} // namespace

CandidateRoute::CandidateRoute(const Topology &topology, SmallVector<int> visited,
                               size_t weightCount)
    : devices(std::move(visited)),
      stops(llvm::map_to_vector(devices, [&](int device) { return topology.devices[device]; })),
      placer(stops, weightCount), choices(size() - 1), hops(size() * size()) {
  for (int from : llvm::seq<int>(size()))
    for (int to : llvm::seq<int>(from + 1, size()))
      hops[from * size() + to] = nextHop(topology, stops, from, to);
}

std::string CandidateRoute::describe() const {
  SmallVector<StringRef> names;
  for (DeviceOp device : stops)
    if (names.empty() || names.back() != device.getCloudName())
      names.push_back(device.getCloudName());
  return llvm::join(names, " -> ");
}

FailureOr<std::vector<CandidateRoute>> proposeRoutes(RouteOp op, const Topology &topology,
                                                     const Workload &workload) {
  RouteBuilder builder(topology, workload);
  for (int cloud : builder.clouds)
    if (DeviceOp device = topology.devices[cloud]; topology.findPath(builder.owner, cloud).empty())
      return emitError(device.getLoc())
             << "no chain of links joins cloud \"" << device.getName() << "\" to \""
             << DeviceOp(topology.devices[builder.owner]).getName() << "\"";

  ArrayRef<Attribute> patterns = op.getCuts() ? op.getCutsAttr().getValue() : ArrayRef<Attribute>();
  Devices listed = builder.listedOrder();
  FailureOr<CandidateRoute> first = op.getDevices() ? readPinnedRoute(op, topology, builder)
                                                    : builder.complete(listed, patterns.size());
  if (failed(first) || failed(pinCuts(op, patterns, workload.order, *first)))
    return failure();
  std::vector<int> segments;
  builder.placeEarliest(*first, segments);
  if (segments.size() < workload.skeleton.nodes.size())
    return reportStrandedData(workload.skeleton.nodes[segments.size()], first->stops, op.getLoc());

  std::vector<CandidateRoute> routes{*first};
  if (op.getDevices() || op.getCuts())
    return routes;
  for (const Devices &order : builder.orderClouds()) {
    if (routes.size() > 1 && routes.size() * first->size() >= kMostSegmentsTried)
      break;
    for (bool copiesFrozen : {true, false})
      if (CandidateRoute route = builder.complete(order, 0, copiesFrozen);
          std::ranges::count(routes, route.devices, &CandidateRoute::devices) == 0)
        markRelays(routes.emplace_back(std::move(route)));
  }
  return routes;
}

std::vector<CandidateRoute> proposeShorterRoutes(const CandidateRoute &route,
                                                 const Topology &topology,
                                                 const Workload &workload) {
  RouteBuilder builder(topology, workload);
  std::vector<Devices> orders;
  if (builder.clouds.size() > 1)
    orders.push_back({builder.owner});
  for (int spare : builder.clouds) {
    Devices order{builder.owner};
    for (int device : route.devices)
      if (device != spare && topology.cloudOf(device) == device &&
          !llvm::is_contained(order, device))
        order = builder.extend(order, device);
    if (!llvm::is_contained(order, spare) && !llvm::is_contained(orders, order) &&
        !llvm::is_contained(builder.complete(order).devices, spare))
      orders.push_back(order);
  }
  std::vector<CandidateRoute> routes;
  for (const Devices &order : orders)
    markRelays(routes.emplace_back(builder.complete(order)));
  return routes;
}

void closeRelays(Cuts &cuts, const CandidateRoute &route, int weightCount) {
  for (size_t i = cuts.size(); i-- > 0;)
    if (route.choices[i].relay)
      cuts[i] = i + 1 < cuts.size() ? cuts[i + 1] : weightCount;
}

LogicalResult checkCuts(RouteOp op, const CandidateRoute &route, const Cuts &cuts,
                        const Workload &workload, bool fits) {
  Placer placer = route.placer;
  placer.cutAt(cuts);
  placer.place(workload.skeleton);
  auto holderOf = [&](int weight) { return route.stops[placer.segmentOfWeight(weight)]; };
  for (auto [choice, wanted] : llvm::zip(route.choices, llvm::drop_begin(route.stops)))
    if (choice.pinned && holderOf(*choice.pinned) != wanted)
      return emitError(op.getLoc())
             << "cloud \"" << DeviceOp(wanted).getCloudName() << "\" cannot start at weight \""
             << VariableOp(workload.order[*choice.pinned]).getName()
             << "\", whose layer needs raw data or another cloud's weight; cut later, or add the "
             << "cloud to share_with";
  bool mayIdle = !fits || op.getDevices() || op.getCuts() || route.size() == 1;
  for (DeviceOp device : op->getParentOfType<ModuleOp>().getOps<DeviceOp>()) {
    if (!llvm::is_contained(route.stops, device))
      return emitError(op.getLoc()) << "the route leaves out cloud \"" << device.getCloudName()
                                    << "\"; add it, or remove that cloud from the job";
    if (!mayIdle && llvm::none_of(llvm::seq<int>(workload.order.size()),
                                  [&](int weight) { return holderOf(weight) == device; }))
      return emitError(device.getLoc())
             << "no cut gives " << (device.getCloud() ? "each device of " : "") << "cloud \""
             << device.getCloudName() << "\" any of the model's " << workload.order.size()
             << " weights; " << (device.getMemory() ? "add memory, " : "")
             << "list fewer clouds or devices or, if the model uses its raw inputs throughout, add "
                "this one to share_with";
  }
  return success();
}

} // namespace neb::plan
