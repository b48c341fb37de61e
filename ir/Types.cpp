#include "ir/Types.h"

using namespace mlir;

namespace neb {
namespace {

DType dtypeOf(Type element) {
  if (element.isBF16())
    return DType::BF16;
  switch (element.getIntOrFloatBitWidth()) {
  case 1:
    return DType::Bool;
  case 8:
    return DType::I8;
  case 16:
    return DType::F16;
  case 32:
    return element.isFloat() ? DType::F32 : DType::I32;
  default:
    return element.isFloat() ? DType::F64 : DType::I64;
  }
}

} // namespace

Type withElementType(Type type, Type element) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor ? tensor.clone(element) : type;
}

TensorSpec specOf(Type tensorType) {
  auto type = cast<RankedTensorType>(tensorType);
  return {dtypeOf(type.getElementType()), type.getShape().vec()};
}

std::optional<Shape> broadcastShapes(ArrayRef<int64_t> a, ArrayRef<int64_t> b) {
  if (a.size() < b.size())
    std::swap(a, b);
  Shape shape(a);
  for (auto [size, other] : llvm::zip(MutableArrayRef(shape).take_back(b.size()), b)) {
    if (size == 1)
      size = other;
    else if (other != 1 && other != size)
      return std::nullopt;
  }
  return shape;
}

Shape gatherShape(ArrayRef<int64_t> input, ArrayRef<int64_t> indices, int64_t axis) {
  Shape shape(input.take_front(axis));
  llvm::append_range(shape, indices);
  llvm::append_range(shape, input.drop_front(axis + 1));
  return shape;
}

Shape reduceShape(ArrayRef<int64_t> input, ArrayRef<int64_t> axes) {
  Shape shape(input);
  for (int64_t axis : axes)
    shape[axis] = 1;
  return shape;
}

std::optional<Shape> matmulShape(ArrayRef<int64_t> lhs, ArrayRef<int64_t> rhs, bool transposeLhs,
                                 bool transposeRhs) {
  if (lhs.size() < 2 || rhs.size() < 2 || (rhs.size() > 2 && lhs.drop_back(2) != rhs.drop_back(2)))
    return std::nullopt;
  ArrayRef<int64_t> left = lhs.take_back(2), right = rhs.take_back(2);
  if (left[!transposeLhs] != right[transposeRhs])
    return std::nullopt;
  Shape shape(lhs.drop_back(2));
  shape.append({left[transposeLhs], right[!transposeRhs]});
  return shape;
}

Shape inversePermutation(ArrayRef<int64_t> permutation) {
  Shape inverse(permutation.size());
  for (auto [position, axis] : llvm::enumerate(permutation))
    inverse[axis] = static_cast<int64_t>(position);
  return inverse;
}

std::string formatShape(ArrayRef<int64_t> shape) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  llvm::interleaveComma(shape, stream);
  return "[" + text + "]";
}

} // namespace neb
