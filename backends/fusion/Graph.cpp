#include "backends/fusion/Graph.h"

#include <cmath>

namespace neb::fusion {

int64_t byteWidth(mlir::Type element) { return (element.getIntOrFloatBitWidth() + 7) / 8; }

BinaryKind combinerOf(ReduceKind kind) {
  switch (kind) {
  case ReduceKind::Sum:
    return BinaryKind::Add;
  case ReduceKind::Prod:
    return BinaryKind::Mul;
  case ReduceKind::Max:
    return BinaryKind::Max;
  case ReduceKind::Min:
    return BinaryKind::Min;
  }
  llvm_unreachable("unknown reduction");
}

mlir::TypedAttr identityOf(ReduceKind kind, mlir::Type element) {
  mlir::Builder builder(element.getContext());
  if (kind == ReduceKind::Sum)
    return builder.getZeroAttr(element);
  if (kind == ReduceKind::Prod)
    return builder.getOneAttr(element);
  bool isMax = kind == ReduceKind::Max;
  if (element.isFloat())
    return builder.getFloatAttr(element, isMax ? -INFINITY : INFINITY);
  unsigned width = element.getIntOrFloatBitWidth();
  return builder.getIntegerAttr(element, isMax ? llvm::APInt::getSignedMinValue(width)
                                               : llvm::APInt::getSignedMaxValue(width));
}

static Shape paddedShape(const Node &node) {
  Shape padded = node.shape;
  if (node.pitch)
    padded.back() = node.pitch;
  return padded;
}

Layout Node::layout() const { return Layout::dense(paddedShape(*this)).resized(shape); }

int64_t Node::bytes() const { return product(paddedShape(*this)) * byteWidth(type); }

bool Graph::widens(NodeId id) const {
  const Node &node = nodes[id];
  return node.kind == NodeKind::Map && node.function == Function(Movement::Convert) &&
         node.type.isF32() && typeOf(node.operands[0]).isBF16();
}

NodeId Graph::bufferOf(NodeId id) const {
  while (nodes[id].overwrites != kNoNode)
    id = nodes[id].overwrites;
  return id;
}

bool Graph::isWhole(const Tensor &tensor) const {
  return tensor.layout.isDense() && tensor.layout.elements() == product(nodes[tensor.node].shape);
}

Tensor Graph::add(Node node) {
  node.origin = origin;
  nodes.push_back(std::move(node));
  return {size() - 1, Layout::dense(nodes.back().shape)};
}

Tensor Graph::input(Place place, mlir::Type type, Sizes shape) {
  return add({.kind = NodeKind::Input, .type = type, .shape = Shape(shape), .place = place});
}

Tensor Graph::splat(mlir::TypedAttr value, Sizes shape) {
  Tensor scalar = add({.kind = NodeKind::Splat, .type = value.getType(), .splat = value});
  return {scalar.node, Layout::uniform(shape)};
}

Tensor Graph::splat(mlir::Type type, double value, Sizes shape) {
  if (type.isFloat())
    return splat(builder.getFloatAttr(type, value), shape);
  llvm::APInt bits(64, static_cast<int64_t>(value), /*isSigned=*/true);
  return splat(builder.getIntegerAttr(type, bits.trunc(type.getIntOrFloatBitWidth())), shape);
}

Tensor Graph::iota(mlir::Type type, Sizes shape, int64_t axis) {
  Layout layout = Layout::uniform(shape);
  layout.strides[axis] = shape[axis] == 1 ? 0 : 1;
  return {add({.kind = NodeKind::Position, .type = type, .shape = {shape[axis]}}).node, layout};
}

Tensor Graph::map(Function function, llvm::ArrayRef<Tensor> operands, mlir::Type type) {
  if (std::holds_alternative<Predicate>(function))
    type = builder.getI1Type();
  return add({.kind = NodeKind::Map,
              .type = type ? type : typeOf(operands.back()),
              .shape = operands.front().layout.shape,
              .operands = llvm::SmallVector<Tensor, 2>(operands),
              .function = function});
}

Tensor Graph::map(Function function, const Tensor &lhs, double rhs) {
  return map(function, {lhs, splat(typeOf(lhs), rhs, lhs.shape())});
}

Tensor Graph::reduceRows(ReduceKind kind, const Tensor &tensor) {
  Shape shape = tensor.layout.shape;
  shape[columnAxis(shape)] = 1;
  return add({.kind = NodeKind::RowReduce,
              .type = typeOf(tensor),
              .shape = shape,
              .operands = {tensor},
              .function = kind});
}

Tensor Graph::reshape(const Tensor &tensor, Sizes shape) {
  if (std::optional<Layout> layout = tensor.layout.reshaped(shape))
    return {tensor.node, *layout};
  return {copy(tensor).node, Layout::dense(shape)};
}

Tensor Graph::inMemory(const Tensor &tensor) {
  NodeKind kind = nodes[tensor.node].kind;
  return kind == NodeKind::Splat || kind == NodeKind::Position ? copy(tensor) : tensor;
}

} // namespace neb::fusion
