#include "passes/plan/Routes.h"

#include <llvm/ADT/StringExtras.h>

using namespace mlir;

namespace neb::plan {
namespace {

using Clouds = SmallVector<int>;

/// Every order of five clouds is tried. Of more, only the most promising are.
constexpr size_t kMostOrders = 24;
/// Trying a route costs in step with its length, so long ones get fewer tries.
constexpr size_t kMostSegmentsTried = 144;
/// Links are compared by the time that this much takes over them.
constexpr double kTypicalBytes = 1e6;

class TourBuilder {
public:
  TourBuilder(const Topology &topology, const Workload &workload)
      : topology(topology), workload(workload) {
    for (auto [index, cloud] : llvm::enumerate(topology.clouds)) {
      if (!CloudOp(cloud).getSite())
        sites.push_back(index);
      if (CloudOp(cloud).getAccess() == DataAccess::Owner)
        owner = index;
    }
  }

  /// Chains of links from the owner through all sites, by a beam search on the links' times.
  std::vector<Clouds> orderSites() const {
    std::vector<Clouds> beam{{owner}};
    for (size_t round = 1; round < sites.size(); ++round) {
      std::vector<Clouds> longer;
      for (const Clouds &order : beam) {
        auto left = llvm::filter_to_vector(
            sites, [&](int site) { return !llvm::is_contained(order, site); });
        if (left.empty())
          longer.push_back(order);
        for (int site : left)
          if (Clouds next = extend(order, site); !llvm::is_contained(longer, next))
            longer.push_back(next);
      }
      std::ranges::stable_sort(longer, {}, [&](const Clouds &order) { return timeOf(order); });
      longer.resize(std::min(longer.size(), kMostOrders));
      beam = std::move(longer);
    }
    return beam;
  }

  /// Always to the nearest site that is left, and of those to the first listed.
  Clouds listedOrder() const {
    for (Clouds order{owner};;) {
      Clouds nearest;
      for (int site : sites)
        if (Clouds next = extend(order, site);
            !llvm::is_contained(order, site) && (nearest.empty() || next.size() < nearest.size()))
          nearest = next;
      if (nearest.empty())
        return order;
      order = nearest;
    }
  }

  Clouds extend(Clouds order, int site) const {
    llvm::append_range(order, llvm::drop_begin(topology.findPath(order.back(), site)));
    return order;
  }

  /// The first visit to a site goes through all its devices.
  Tour through(const Clouds &order) const {
    Clouds clouds;
    for (int site : order) {
      bool isFirst = !llvm::is_contained(clouds, site);
      for (int cloud : llvm::seq<int>(topology.clouds.size()))
        if (isFirst ? topology.siteOf(cloud) == site : cloud == site)
          clouds.push_back(cloud);
    }
    return {topology, clouds, workload.order.size()};
  }

  /// Comes home at the end if the data or a tied weight needs that, or the job has a cut for it.
  Tour complete(const Clouds &order, size_t pinnedCuts = 0) const {
    Tour tour = through(order);
    if (tour.size() == 1 || (pinnedCuts < order.size() && !meetsHomeAgain(tour)))
      return tour;
    Clouds clouds = tour.clouds;
    llvm::append_range(clouds, llvm::drop_begin(topology.findPath(clouds.back(), owner)));
    return {topology, clouds, workload.order.size()};
  }

  /// With each open cut as early as it can be, whatever must meet the data or a weight again shows.
  Placer placeEarliest(const Tour &tour, std::vector<int> &segments) const {
    Placer placer = tour.placer;
    Cuts cuts;
    for (const CutChoice &choice : tour.choices)
      cuts.push_back(choice.pinned.value_or(cuts.empty() ? 1 : cuts.back()));
    llvm::sort(cuts);
    placer.cutAt(cuts);
    segments = placer.place(workload.skeleton);
    return placer;
  }

  Clouds sites;
  int owner = 0;

private:
  double timeOf(const Clouds &order) const {
    double seconds = 0;
    for (auto [from, to] : llvm::zip(order, llvm::drop_begin(order))) {
      LinkOp link = topology.links[*topology.linkBetween(from, to)];
      seconds += sendingSeconds(link, kTypicalBytes) + latencyOf(link);
    }
    return seconds;
  }

  bool meetsHomeAgain(const Tour &tour) const {
    std::vector<int> segments;
    Placer placer = placeEarliest(tour, segments);
    return segments.size() < workload.skeleton.nodes.size() ||
           llvm::any_of(
               llvm::zip(workload.skeleton.nodes, segments),
               [&](auto placed) {
                 auto [node, segment] = placed;
                 return llvm::any_of(node.weights, [&](int weight) {
                   return placer.segmentOfWeight(weight) != segment;
                 });
               });
  }

  const Topology &topology;
  const Workload &workload;
};

/// A cloud that is met again before the end only passes tensors on.
void markRelays(Tour &tour) {
  for (size_t segment = 1; segment + 1 < tour.size(); ++segment)
    tour.choices[segment - 1].relay =
        llvm::is_contained(ArrayRef(tour.clouds).take_front(segment), tour.clouds[segment]);
}

/// The job's cuts go to the segments in order. Unless there is one for each, they pass over relays
/// and over the cuts among a cloud's devices.
LogicalResult pinCuts(RouteOp op, ArrayRef<Attribute> patterns, const WeightOrder &order,
                      Tour &tour) {
  if (patterns.size() >= tour.size())
    return emitError(op.getLoc()) << "there are " << patterns.size() << " cuts, but a route of "
                                  << tour.size() << " segments has room for " << tour.size() - 1;
  bool isComplete = patterns.size() + 1 == tour.size();
  if (!op.getClouds() && !isComplete)
    markRelays(tour);
  int start = 0;
  for (auto [choice, cloud] : llvm::zip(tour.choices, llvm::drop_begin(tour.route))) {
    if (choice.relay || patterns.empty() || (cloud.getSite() && !isComplete))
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

FailureOr<Tour> readPinnedTour(RouteOp op, const Topology &topology, const TourBuilder &builder) {
  FailureOr<Route> route = readRoute(op->getParentOfType<ModuleOp>());
  if (failed(route))
    return failure();
  auto order = llvm::map_to_vector(*route, [&](CloudOp cloud) { return topology.indexOf(cloud); });
  if (order.front() != builder.owner)
    return emitError(op.getLoc()) << "the route must start in cloud \""
                                  << CloudOp(topology.clouds[builder.owner]).getName()
                                  << "\", which owns the data";
  return builder.through(order);
}

} // namespace

Tour::Tour(const Topology &topology, SmallVector<int> visited, size_t weightCount)
    : clouds(std::move(visited)),
      route(llvm::map_to_vector(clouds, [&](int cloud) { return topology.clouds[cloud]; })),
      placer(route, weightCount), choices(size() - 1), hops(size() * size()) {
  for (int from : llvm::seq<int>(size()))
    for (int to : llvm::seq<int>(from + 1, size()))
      hops[from * size() + to] = nextHop(topology, route, from, to);
}

std::string Tour::describe() const {
  SmallVector<StringRef> names;
  for (CloudOp cloud : route)
    if (names.empty() || names.back() != cloud.getSiteName())
      names.push_back(cloud.getSiteName());
  return llvm::join(names, " -> ");
}

FailureOr<std::vector<Tour>> proposeTours(RouteOp op, const Topology &topology,
                                          const Workload &workload) {
  TourBuilder builder(topology, workload);
  for (int site : builder.sites)
    if (CloudOp cloud = topology.clouds[site]; topology.findPath(builder.owner, site).empty())
      return emitError(cloud.getLoc())
             << "no chain of links joins cloud \"" << cloud.getName() << "\" to \""
             << CloudOp(topology.clouds[builder.owner]).getName() << "\"";

  ArrayRef<Attribute> patterns = op.getCuts() ? op.getCutsAttr().getValue() : ArrayRef<Attribute>();
  Clouds listed = builder.listedOrder();
  FailureOr<Tour> first = op.getClouds() ? readPinnedTour(op, topology, builder)
                                         : builder.complete(listed, patterns.size());
  if (failed(first) || failed(pinCuts(op, patterns, workload.order, *first)))
    return failure();
  std::vector<int> segments;
  builder.placeEarliest(*first, segments);
  if (segments.size() < workload.skeleton.nodes.size())
    return reportStrandedData(workload.skeleton.nodes[segments.size()], first->route, op.getLoc());

  std::vector<Tour> tours{*first};
  if (op.getClouds() || op.getCuts())
    return tours;
  for (const Clouds &order : builder.orderSites()) {
    if (tours.size() > 1 && tours.size() * first->size() >= kMostSegmentsTried)
      break;
    if (Tour tour = builder.complete(order);
        std::ranges::count(tours, tour.clouds, &Tour::clouds) == 0)
      markRelays(tours.emplace_back(std::move(tour)));
  }
  return tours;
}

std::vector<Tour> proposeShorterTours(const Tour &tour, const Topology &topology,
                                      const Workload &workload) {
  TourBuilder builder(topology, workload);
  std::vector<Clouds> orders;
  if (builder.sites.size() > 1)
    orders.push_back({builder.owner});
  for (int spare : builder.sites) {
    Clouds order{builder.owner};
    for (int cloud : tour.clouds)
      if (cloud != spare && topology.siteOf(cloud) == cloud && !llvm::is_contained(order, cloud))
        order = builder.extend(order, cloud);
    if (!llvm::is_contained(order, spare) && !llvm::is_contained(orders, order) &&
        !llvm::is_contained(builder.complete(order).clouds, spare))
      orders.push_back(order);
  }
  std::vector<Tour> tours;
  for (const Clouds &order : orders)
    markRelays(tours.emplace_back(builder.complete(order)));
  return tours;
}

void closeRelays(Cuts &cuts, const Tour &tour, int weightCount) {
  for (size_t i = cuts.size(); i-- > 0;)
    if (tour.choices[i].relay)
      cuts[i] = i + 1 < cuts.size() ? cuts[i + 1] : weightCount;
}

LogicalResult checkCuts(RouteOp op, const Tour &tour, const Cuts &cuts, const Workload &workload) {
  Placer placer = tour.placer;
  placer.cutAt(cuts);
  placer.place(workload.skeleton);
  auto holderOf = [&](int weight) { return tour.route[placer.segmentOfWeight(weight)]; };
  for (auto [choice, wanted] : llvm::zip(tour.choices, llvm::drop_begin(tour.route)))
    if (choice.pinned && holderOf(*choice.pinned) != wanted)
      return emitError(op.getLoc())
             << "cloud \"" << CloudOp(wanted).getName() << "\" cannot start at weight \""
             << VariableOp(workload.order[*choice.pinned]).getName()
             << "\", whose layer needs raw data or another cloud's weight; cut later, or add the "
             << "cloud to share_with";
  bool mayIdle = op.getClouds() || op.getCuts() || tour.size() == 1;
  for (CloudOp cloud : op->getParentOfType<ModuleOp>().getOps<CloudOp>()) {
    if (!llvm::is_contained(tour.route, cloud))
      return emitError(op.getLoc()) << "the route leaves out cloud \"" << cloud.getName()
                                    << "\"; add it, or remove that cloud from the job";
    if (!mayIdle && llvm::none_of(llvm::seq<int>(workload.order.size()),
                                  [&](int weight) { return holderOf(weight) == cloud; }))
      return emitError(cloud.getLoc())
             << "no cut gives cloud \"" << cloud.getName() << "\" any of the model's "
             << workload.order.size() << " weights; list fewer clouds or, if the model uses its "
             << "raw inputs throughout, add this one to share_with";
  }
  return success();
}

} // namespace neb::plan
