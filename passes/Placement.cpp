#include "passes/Placement.h"

using namespace mlir;

namespace neb {
namespace {

/// The transfer of `value` that reaches `cloud` no later than `segment`, made if there is none.
Value transferTo(Value value, CloudOp source, CloudOp cloud, int64_t segment, bool exact) {
  for (Operation *user : value.getUsers())
    if (auto transfer = dyn_cast<TransferOp>(user);
        transfer && transfer.getTarget() == cloud.getName() && placeOf(user).segment <= segment)
      return transfer;
  PlacingBuilder ops(value.getContext());
  ops.place = {segment};
  ops.setInsertionPointAfterValue(value);
  return TransferOp::create(ops, value.getLoc(), value, source.getName(), cloud.getName(), exact);
}

} // namespace

Place placeOf(Operation *op) {
  Place place;
  if (auto segment = op->getAttrOfType<IntegerAttr>(kSegmentAttr))
    place.segment = segment.getInt();
  if (auto phase = op->getAttrOfType<StringAttr>(kPhaseAttr))
    place.phase = *symbolizePhase(phase);
  return place;
}

void setPlace(Operation *op, Place place) {
  Builder attributes(op);
  op->setDiscardableAttr(kSegmentAttr, attributes.getI64IntegerAttr(place.segment));
  if (place.phase != Phase::Forward)
    op->setDiscardableAttr(kPhaseAttr, attributes.getStringAttr(stringifyEnum(place.phase)));
}

FailureOr<Route> readRoute(ModuleOp module) {
  auto op = findOp<RouteOp>(module);
  if (!op || !op.getClouds() || op.getCloudsAttr().empty())
    return emitError(module.getLoc(), "the module has no route; run neb-plan first");
  Route route;
  for (auto name : op.getCloudsAttr().getAsRange<FlatSymbolRefAttr>()) {
    auto cloud = module.lookupSymbol<CloudOp>(name);
    if (!route.empty() && !findLink(route.back(), cloud))
      return emitError(op.getLoc())
             << "the route goes from \"" << route.back().getName() << "\" to \"" << cloud.getName()
             << "\", but no link joins them; add one, or pass through another cloud";
    route.push_back(cloud);
  }
  for (GraphOp graph : module.getOps<GraphOp>())
    for (Operation &placed : *graph.getBody())
      if (placeOf(&placed).segment >= std::ssize(route))
        return placed.emitOpError("stands beyond the end of the route");
  return route;
}

Route findPath(CloudOp source, CloudOp target) {
  Topology topology(source->getParentOfType<ModuleOp>());
  return llvm::map_to_vector(topology.findPath(topology.indexOf(source), topology.indexOf(target)),
                             [&](int cloud) { return topology.clouds[cloud]; });
}

int64_t nextHop(const Topology &topology, const Route &route, int64_t from, int64_t to) {
  // Neighbours on the route are linked, so some hop is always open.
  while (!topology.linkBetween(topology.indexOf(route[from]), topology.indexOf(route[to])))
    --to;
  return to;
}

Value bringTo(Value value, int64_t segment, const Route &route, bool exact) {
  for (int64_t from = placeOf(value).segment; route[from] != route[segment];
       from = placeOf(value).segment) {
    int64_t hop = nextHop(Topology(route[from]->getParentOfType<ModuleOp>()), route, from, segment);
    value = transferTo(value, route[from], route[hop], hop, exact);
  }
  return value;
}

} // namespace neb
