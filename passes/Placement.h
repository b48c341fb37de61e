// Where an op stands between placement and outlining.
#pragma once

#include "passes/Topology.h"

namespace neb {

/// A part of the route and of the step. The ops of one place become one stage.
struct Place {
  int64_t segment = 0;
  Phase phase = Phase::Forward;

  bool operator==(const Place &) const = default;
};

/// An op without a place, such as an input, counts as forward work of the first segment.
/// A transfer stands where it arrives.
Place placeOf(mlir::Operation *op);
inline Place placeOf(mlir::Value value) { return placeOf(value.getDefiningOp()); }
void setPlace(mlir::Operation *op, Place place);

/// A builder whose ops all get the place that it was last given.
class PlacingBuilder : private mlir::OpBuilder::Listener, public mlir::OpBuilder {
public:
  explicit PlacingBuilder(mlir::MLIRContext *context) : OpBuilder(context, this) {}
  PlacingBuilder(const PlacingBuilder &) = delete;

  Place place;

private:
  void notifyOperationInserted(mlir::Operation *op, InsertPoint) override { setPlace(op, place); }
};

/// The device of each segment.
using Route = llvm::SmallVector<DeviceOp>;

/// The module's route. It is an error if there is none, or if an op stands beyond its end.
mlir::FailureOr<Route> readRoute(mlir::ModuleOp module);

/// Where a tensor goes next on its way to a later segment on another device: as far as a link goes.
int64_t nextHop(const Topology &topology, const Route &route, int64_t from, int64_t to);

/// Brings `value` to the device of `segment`, by the transfers that exist and by new ones.
mlir::Value bringTo(mlir::Value value, int64_t segment, const Route &route, bool exact);

} // namespace neb
