// Gathers and scatters. The IR indexes one axis, so the others are flattened into it.
#include "frontends/onnx/operators/Common.h"

namespace neb::onnx_import {
namespace {

Value countFromStart(Builder &b, Value indices, int64_t length) {
  indices = b.convert(indices, b.ops.getI64Type());
  Value fromEnd = b.add(indices, static_cast<double>(length));
  return b.select(b.compare(Predicate::Lt, indices, 0), fromEnd, indices);
}

/// The row-major positions in `shape` of the points whose coordinates on each axis are given.
Value flatten(Builder &b, const Values &coordinates, Sizes shape) {
  Value position = b.splat({}, b.ops.getI64Type(), 0);
  for (auto [coordinate, size] : llvm::zip(coordinates, shape))
    position = b.add(b.mul(position, static_cast<double>(size)), coordinate);
  return position;
}

Value elementPositions(Builder &b, Sizes shape, Value indices, int64_t axis) {
  Values coordinates;
  for (int64_t other : llvm::seq(rankOf(indices)))
    coordinates.push_back(other == axis ? countFromStart(b, indices, shape[axis])
                                        : indicesAlong(b, shapeOf(indices), other));
  return flatten(b, coordinates, shape);
}

struct ElementIndices {
  Value indices;
  int64_t axis;
};

Result<ElementIndices> readElementIndices(Node &node, Builder &b) {
  Value data = node.input(0), indices = node.input(1);
  NEB_ASSIGN(int64_t axis, node.axisOf(data, 0));
  bool fits = rankOf(indices) == rankOf(data);
  for (auto [other, size] : llvm::enumerate(shapeOf(indices)))
    fits = fits && (static_cast<int64_t>(other) == axis || size <= shapeOf(data)[other]);
  if (!fits)
    return badInput("indices of shape {} do not fit data of shape {}",
                    formatShape(shapeOf(indices)), formatShape(shapeOf(data)));
  NEB_ASSIGN(indices, checkIndices(node, b, indices, data, axis));
  return ElementIndices{indices, axis};
}

/// `data` with its indexed axes merged into the first, and the positions along that.
struct Slices {
  Value data, positions;
};

/// The last axis of `indices` holds coordinates on the axes of `data` after the first `batchRank`.
Result<Slices> locateSlices(Node &node, Builder &b, int64_t batchRank) {
  Value data = node.input(0), indices = node.input(1);
  NEB_TRY(checkRank(indices, 1));
  Sizes shape = shapeOf(data), points = shapeOf(indices).drop_back();
  int64_t depth = shapeOf(indices).back();
  if (batchRank < 0 || batchRank > std::ssize(points) || batchRank + depth > rankOf(data) ||
      shape.take_front(batchRank) != points.take_front(batchRank))
    return badInput("indices of shape {} do not fit data of shape {}",
                    formatShape(shapeOf(indices)), formatShape(shape));

  Values coordinates;
  for (int64_t axis : llvm::seq(batchRank))
    coordinates.push_back(indicesAlong(b, points, axis));
  for (auto [column, length] : llvm::enumerate(shape.slice(batchRank, depth))) {
    Value coordinate = b.reshape(b.sliceAxis(indices, -1, column, 1), points);
    NEB_ASSIGN(coordinate, checkIndices(node, b, coordinate, data, batchRank + column));
    coordinates.push_back(countFromStart(b, coordinate, length));
  }
  Shape merged = {product(shape.take_front(coordinates.size()))};
  llvm::append_range(merged, shape.drop_front(coordinates.size()));
  return Slices{b.reshape(data, merged), b.broadcast(flatten(b, coordinates, shape), points)};
}

Result<Outputs> importGather(Node &node, Builder &b) {
  Value data = node.input(0), indices = node.input(1);
  NEB_ASSIGN(int64_t axis, node.axisOf(data, 0));
  NEB_ASSIGN(indices, checkIndices(node, b, indices, data, axis));
  Value result = b.gather(data, indices, axis);
  if (axis == 0)
    result.getDefiningOp<GatherOp>().setPaddingIndex(node.paddingRow(data));
  return result;
}

Result<Outputs> importGatherElements(Node &node, Builder &b) {
  NEB_ASSIGN(ElementIndices taken, readElementIndices(node, b));
  return gatherElements(b, node.input(0), taken.indices, taken.axis);
}

Result<Outputs> importGatherND(Node &node, Builder &b) {
  NEB_ASSIGN(Slices slices, locateSlices(node, b, node.intAttribute("batch_dims").value_or(0)));
  return b.gather(slices.data, slices.positions, 0);
}

/// Averages each element with its updates. Integers round down.
Value scatterMean(Builder &b, Slices slices, Value updates) {
  Value total = b.scatter(ScatterKind::Add, slices.data, slices.positions, updates, 0);
  Value ones = b.splatLike(slices.data, 1);
  Value count = b.scatter(ScatterKind::Add, ones, slices.positions, b.splatLike(updates, 1), 0);
  Value mean = b.div(total, count);
  if (isFloat(mean))
    return mean;
  Value isRoundedUp = b.compare(Predicate::Gt, b.mul(mean, count), total);
  return b.sub(mean, b.convert(isRoundedUp, elementTypeOf(mean)));
}

Result<Outputs> scatter(Node &node, Builder &b, Slices slices) {
  Value updates = node.input(2);
  Shape expected = gatherShape(shapeOf(slices.data), shapeOf(slices.positions), 0);
  if (shapeOf(updates) != Sizes(expected))
    return badInput("the updates have shape {} where {} is needed", formatShape(shapeOf(updates)),
                    formatShape(expected));
  std::string reduction = node.stringAttribute("reduction").value_or("none");
  auto kind = reduction == "none" ? ScatterKind::Replace : symbolizeScatterKind(reduction);
  if ((!kind && reduction != "mean") ||
      (kind != ScatterKind::Replace && elementTypeOf(updates).isInteger(1)))
    return badInput("the reduction \"{}\" is not supported for this type", reduction);
  Value result = kind ? b.scatter(*kind, slices.data, slices.positions, updates, 0)
                      : scatterMean(b, slices, updates);
  return b.reshape(result, shapeOf(node.input(0)));
}

Result<Outputs> importScatterElements(Node &node, Builder &b) {
  Value data = node.input(0);
  NEB_ASSIGN(ElementIndices given, readElementIndices(node, b));
  return scatter(node, b,
                 {b.reshape(data, sizeOf(data)),
                  elementPositions(b, shapeOf(data), given.indices, given.axis)});
}

Result<Outputs> importScatterND(Node &node, Builder &b) {
  NEB_ASSIGN(Slices slices, locateSlices(node, b, 0));
  return scatter(node, b, slices);
}

constexpr Operator kOperators[] = {
    {"Gather", 1, "ti", importGather},
    {"GatherElements", 11, "ti", importGatherElements},
    {"GatherND", 11, "ti", importGatherND},
    {"Scatter", 9, "TiT", importScatterElements},
    {"ScatterElements", 11, "TiT", importScatterElements},
    {"ScatterND", 11, "TiT", importScatterND},
};

} // namespace

Value gatherElements(Builder &b, Value data, Value indices, int64_t axis) {
  Value positions = elementPositions(b, shapeOf(data), indices, axis);
  return b.gather(b.reshape(data, sizeOf(data)), positions, 0);
}

llvm::ArrayRef<Operator> indexingOperators() { return kOperators; }

} // namespace neb::onnx_import
