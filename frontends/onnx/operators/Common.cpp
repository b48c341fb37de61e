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

} // namespace neb::onnx_import
