#include "frontends/onnx/operators/Common.h"

namespace neb::onnx_import {

Value moveAxis(Builder &b, Value input, int64_t from, int64_t to) {
  auto permutation = llvm::to_vector(llvm::seq(rankOf(input)));
  permutation.erase(permutation.begin() + from);
  permutation.insert(permutation.begin() + to, from);
  return b.transpose(input, permutation);
}

Shape shapeAlong(int64_t rank, int64_t axis, int64_t size) {
  Shape shape(rank, 1);
  shape[axis] = size;
  return shape;
}

Value indicesAlong(Builder &b, Sizes shape, int64_t axis) {
  return b.iota(shapeAlong(shape.size(), axis, shape[axis]), b.ops.getI64Type(), axis);
}

Result<Value> checkIndices(Node &node, Builder &b, Value indices, const IndexBounds &bounds) {
  // The range of a larger constant is cheaper to reason about than to compute.
  constexpr int64_t kMostComputed = int64_t{1} << 16;
  const Tensor *known = sizeOf(indices) <= kMostComputed ? node.findConstant(indices) : nullptr;
  for (int64_t index : known ? Sizes(known->integers) : Sizes())
    if (!bounds.allow(index))
      return badInput("{}", bounds.refuseConstant(index));
  if (known || sizeOf(indices) == 0)
    return indices;
  auto marker = b.create<ReshapeOp>(indices.getType(), indices);
  bounds.noteOn(marker);
  return marker.getResult();
}

Result<Value> checkIndices(Node &node, Builder &b, Value indices, Value data, int64_t axis) {
  int64_t size = shapeOf(data)[axis];
  if (size == 0 && sizeOf(indices) > 0)
    return badInput("it indexes an empty axis");
  auto table = data.getDefiningOp<ReadOp>();
  std::string subject =
      table ? fmt::format("the table \"{}\" of {} entries", table.getVariable().str(), size)
            : fmt::format("an axis of size {}", size);
  return checkIndices(node, b, indices, {-size, size - 1, subject});
}

} // namespace neb::onnx_import
