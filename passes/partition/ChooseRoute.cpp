#include "passes/Passes.h"
#include "passes/partition/Balance.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_CHOOSEROUTEPASS
#include "passes/Passes.h.inc"

namespace {

/// From the owner through every cloud: always to the nearest that is left, and of those to the
/// first listed.
FailureOr<Route> visitAll(ModuleOp module, CloudOp owner) {
  for (Route route = {owner};;) {
    Route nearest;
    for (CloudOp cloud : module.getOps<CloudOp>()) {
      if (llvm::is_contained(route, cloud))
        continue;
      Route path = findPath(route.back(), cloud);
      if (path.empty())
        return emitError(cloud.getLoc()) << "no chain of links joins cloud \"" << cloud.getName()
                                         << "\" to \"" << owner.getName() << "\"";
      if (nearest.empty() || path.size() < nearest.size())
        nearest = path;
    }
    if (nearest.empty())
      return route;
    llvm::append_range(route, llvm::drop_begin(nearest));
  }
}

class RouteChooser {
public:
  RouteChooser(ModuleOp module, RouteOp op, GraphOp graph)
      : module(module), op(op), skeleton(graph, SymbolTable(module), order) {}

  LogicalResult run(CloudOp owner) {
    bool pinned = op.getClouds().has_value();
    FailureOr<Route> given = pinned ? readRoute(module) : visitAll(module, owner);
    if (failed(given))
      return failure();
    route = *given;
    if (route.front() != owner)
      return emitError(op.getLoc())
             << "the route must start in cloud \"" << owner.getName() << "\", which owns the data";
    if (!pinned && route.size() > 1 && needsToComeHome())
      llvm::append_range(route, llvm::drop_begin(findPath(route.back(), owner)));

    if (const Skeleton::Node *node = findStranded(earliestCuts()))
      return reportStrandedData(*node, route, op.getLoc());

    FailureOr<SmallVector<CutChoice>> choices = readChoices(pinned);
    if (failed(choices))
      return failure();
    auto schedule = findOp<ScheduleOp>(module);
    Cuts cuts =
        balanceCuts(skeleton, order, route, *choices, schedule ? schedule.getMicroBatches() : 1);
    if (failed(check(cuts, *choices, /*mayIdle=*/pinned || op.getCuts())))
      return failure();
    record(cuts);
    return success();
  }

private:
  ArrayRef<Attribute> pinnedCuts() {
    return op.getCuts() ? op.getCutsAttr().getValue() : ArrayRef<Attribute>();
  }

  /// With only the first weight at home, whatever must meet the data or that weight again shows.
  Cuts earliestCuts() { return Cuts(route.size() - 1, 1); }

  const Skeleton::Node *findStranded(const Cuts &cuts) {
    size_t placed = Placer(route, cuts, order.size()).place(skeleton).size();
    return placed < skeleton.nodes.size() ? &skeleton.nodes[placed] : nullptr;
  }

  /// Whether the job's cuts, the data or a tied weight need a last segment in the first cloud.
  bool needsToComeHome() {
    if (pinnedCuts().size() >= route.size() || findStranded(earliestCuts()))
      return true;
    Placer placer(route, earliestCuts(), order.size());
    std::vector<int> segments = placer.place(skeleton);
    return llvm::any_of(llvm::zip(skeleton.nodes, segments), [&](auto placed) {
      auto [node, segment] = placed;
      return llvm::any_of(node.weights,
                          [&](int weight) { return placer.segmentOfWeight(weight) != segment; });
    });
  }

  /// The job's cuts go to the segments in order. Ours pass over those that only relay.
  FailureOr<SmallVector<CutChoice>> readChoices(bool routeIsPinned) {
    ArrayRef<Attribute> patterns = pinnedCuts();
    if (patterns.size() >= route.size())
      return emitError(op.getLoc())
             << "there are " << patterns.size() << " cuts, but a route of " << route.size()
             << " segments has room for " << route.size() - 1;
    bool complete = patterns.size() + 1 == route.size();
    SmallVector<CutChoice> choices;
    int start = 0;
    for (size_t segment = 1; segment < route.size(); ++segment) {
      CutChoice &choice = choices.emplace_back();
      choice.relay = !routeIsPinned && !complete && segment + 1 < route.size() &&
                     llvm::is_contained(ArrayRef(route).take_front(segment), route[segment]);
      if (choice.relay || patterns.empty())
        continue;
      StringRef pattern = cast<StringAttr>(patterns.consume_front());
      if (pattern.empty()) {
        choice.relay = true;
        continue;
      }
      FailureOr<int> position = findCut(pattern, order, start, op.getLoc());
      if (failed(position))
        return failure();
      start = *position;
      choice.pinned = start++;
    }
    return choices;
  }

  LogicalResult check(const Cuts &cuts, ArrayRef<CutChoice> choices, bool mayIdle) {
    Placer placer(route, cuts, order.size());
    placer.place(skeleton);
    for (auto [choice, wanted] : llvm::zip(choices, llvm::drop_begin(route))) {
      if (!choice.pinned || route[placer.segmentOfWeight(*choice.pinned)] == wanted)
        continue;
      return emitError(op.getLoc())
             << "cloud \"" << wanted.getName() << "\" cannot start at weight \""
             << VariableOp(order[*choice.pinned]).getName() << "\", whose layer needs raw data or "
             << "another cloud's weight; cut later, or add the cloud to share_with";
    }
    for (CloudOp cloud : module.getOps<CloudOp>()) {
      if (!llvm::is_contained(route, cloud))
        return emitError(op.getLoc()) << "the route leaves out cloud \"" << cloud.getName()
                                      << "\"; add it, or remove that cloud from the job";
      if (!mayIdle && route.size() > 1 && llvm::none_of(llvm::seq<int>(order.size()), [&](int i) {
            return route[placer.segmentOfWeight(i)] == cloud;
          }))
        return emitError(cloud.getLoc())
               << "no cut gives cloud \"" << cloud.getName() << "\" any of the model's "
               << order.size() << " weights; list fewer clouds or, if the model uses its raw "
               << "inputs throughout, add this one to share_with";
    }
    return success();
  }

  void record(const Cuts &cuts) {
    SmallVector<StringRef> names;
    for (auto [i, cut] : llvm::enumerate(cuts)) {
      bool empty = cut == (i + 1 < cuts.size() ? cuts[i + 1] : std::ssize(order));
      names.push_back(empty ? "" : VariableOp(order[cut]).getName());
    }
    mlir::Builder attributes(op);
    op.setCutsAttr(attributes.getStrArrayAttr(names));
    op.setCloudsAttr(attributes.getArrayAttr(llvm::map_to_vector(
        route, [](CloudOp cloud) -> Attribute { return FlatSymbolRefAttr::get(cloud); })));
  }

  ModuleOp module;
  RouteOp op;
  WeightOrder order;
  Skeleton skeleton;
  Route route;
};

struct ChooseRoute : impl::ChooseRoutePassBase<ChooseRoute> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    auto owners = llvm::filter_to_vector(module.getOps<CloudOp>(), [](CloudOp cloud) {
      return cloud.getAccess() == DataAccess::Owner;
    });
    SmallVector<GraphOp> graphs = graphsOf(module, GraphMode::Train);
    if (owners.size() != 1 || graphs.empty()) {
      emitError(module.getLoc(),
                "a route needs a training graph, and one cloud that owns the data");
      return signalPassFailure();
    }
    auto op = findOp<RouteOp>(module);
    if (!op) {
      OpBuilder ops(owners.front());
      op = RouteOp::create(ops, owners.front().getLoc(), ArrayAttr(), ArrayAttr());
    }
    if (failed(RouteChooser(module, op, graphs.back()).run(owners.front())))
      signalPassFailure();
  }
};

} // namespace
} // namespace neb
