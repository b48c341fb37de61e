#include "frontends/onnx/Shapes.h"

using namespace mlir;

namespace neb::onnx_import {

/// Some operators take time that grows with the square of the rank.
static Status checkAxisCount(size_t count) {
  constexpr size_t kMostAxes = 64;
  if (count > kMostAxes)
    return badInput("{} axes are not supported; the most is {}", count, kMostAxes);
  return {};
}

Status checkShape(Sizes shape) {
  NEB_TRY(checkAxisCount(shape.size()));
  constexpr int64_t kMostElements = int64_t{1} << 40;
  int64_t count = 1;
  for (int64_t size : shape) {
    if (size < 0)
      return badInput("the shape {} has a negative size", formatShape(shape));
    if (size > kMostElements / count)
      return badInput("the shape {} is too large", formatShape(shape));
    count *= std::max<int64_t>(size, 1);
  }
  return {};
}

int64_t product(Sizes sizes) { return ShapedType::getNumElements(sizes); }

Result<int64_t> resolveAxis(int64_t axis, int64_t rank) {
  if (axis < -rank || axis >= rank)
    return badInput("axis {} is out of range for a tensor of rank {}", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

Result<Shape> resolveAxes(Sizes axes, int64_t rank) {
  NEB_TRY(checkAxisCount(axes.size()));
  Shape resolved;
  for (int64_t named : axes) {
    NEB_ASSIGN(int64_t axis, resolveAxis(named, rank));
    if (llvm::is_contained(resolved, axis))
      return badInput("the axes {} name axis {} twice", formatShape(axes), axis);
    resolved.push_back(axis);
  }
  return resolved;
}

Result<Shape> commonShape(ArrayRef<Value> values) {
  Shape shape;
  for (Value value : values) {
    if (!value)
      continue;
    std::optional<Shape> joined = broadcastShapes(shape, shapeOf(value));
    // BERT slices its positions, and a slice past the end is just shorter than what it is added to.
    if (!joined)
      return badInput("the shapes {} and {} do not broadcast; if one is cut from a table of "
                      "positions, the sequence is longer than the model allows",
                      formatShape(shape), formatShape(shapeOf(value)));
    shape = *joined;
  }
  NEB_TRY(checkShape(shape));
  return shape;
}

Status checkBroadcastsTo(Value value, Sizes shape) {
  if (broadcastShapes(shapeOf(value), shape) != Shape(shape))
    return badInput("the shape {} does not broadcast to {}", formatShape(shapeOf(value)),
                    formatShape(shape));
  return {};
}

Status checkRank(Value value, int64_t least, int64_t most) {
  if (rankOf(value) < least)
    return badInput("the shape {} needs at least {} axes", formatShape(shapeOf(value)), least);
  if (rankOf(value) > most)
    return badInput("the shape {} may have at most {} axes", formatShape(shapeOf(value)), most);
  return {};
}

} // namespace neb::onnx_import
