#include "passes/Placement.h"

using namespace mlir;

namespace neb {
namespace {

/// The transfer of `value` that reaches `device` no later than `segment`, made if there is none.
Value transferTo(Value value, DeviceOp source, DeviceOp device, int64_t segment, bool exact) {
  for (Operation *user : value.getUsers())
    if (auto transfer = dyn_cast<TransferOp>(user);
        transfer && transfer.getTarget() == device.getName() && placeOf(user).segment <= segment)
      return transfer;
  PlacingBuilder ops(value.getContext());
  ops.place = {segment};
  ops.setInsertionPointAfterValue(value);
  return TransferOp::create(ops, value.getLoc(), value, source.getName(), device.getName(), exact);
}

} // namespace

Place placeOf(Operation *op) {
  auto place = op->getAttrOfType<PlaceAttr>(kPlaceAttr);
  return place ? Place{place.getSegment(), place.getPhase()} : Place();
}

void setPlace(Operation *op, Place place) {
  op->setDiscardableAttr(kPlaceAttr, PlaceAttr::get(op->getContext(), place.segment, place.phase));
}

FailureOr<Route> readRoute(ModuleOp module) {
  auto op = findOp<RouteOp>(module);
  if (!op || !op.getDevices() || op.getDevicesAttr().empty())
    return emitError(module.getLoc(), "the module has no route; run neb-plan first");
  Route route;
  for (auto name : op.getDevicesAttr().getAsRange<FlatSymbolRefAttr>()) {
    auto device = module.lookupSymbol<DeviceOp>(name);
    if (!route.empty() && route.back() != device &&
        !findLink(module, route.back().getName(), device.getName()))
      return emitError(op.getLoc())
             << "the route goes from \"" << route.back().getCloudName() << "\" to \""
             << device.getCloudName()
             << "\", but no link joins them; add one, or pass through another cloud";
    route.push_back(device);
  }
  for (GraphOp graph : module.getOps<GraphOp>())
    for (Operation &placed : *graph.getBody())
      if (placeOf(&placed).segment >= std::ssize(route))
        return placed.emitOpError("stands beyond the end of the route");
  return route;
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
