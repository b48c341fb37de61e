#include "ir/Verify.h"

using namespace mlir;

namespace neb {
namespace {

/// Checks that `part`, placed at `starts` and spread by `steps`, lies within `whole`.
LogicalResult verifyWindow(Operation *op, Value whole, Value part, ArrayRef<int64_t> starts,
                           ArrayRef<int64_t> steps) {
  size_t rank = rankOf(whole);
  if (shapeOf(part).size() != rank || starts.size() != rank || steps.size() != rank)
    return op->emitOpError() << "needs the same rank in its input, result, starts and steps";
  for (auto [axis, bound, size, start, step] :
       llvm::enumerate(shapeOf(whole), shapeOf(part), starts, steps)) {
    if (start < 0 || step < 1)
      return op->emitOpError() << "needs starts from zero and positive steps";
    if (size > 0 && (start >= bound || (size - 1) > (bound - 1 - start) / step))
      return op->emitOpError() << "reaches past size " << bound << " on axis " << axis;
  }
  return success();
}

LogicalResult verifyIndexing(Operation *op, Value input, Value indices, int64_t axis,
                             StringRef what, Value slices) {
  if (failed(verifyAxis(op, input, axis)))
    return failure();
  if (shapeOf(input)[axis] == 0 && sizeOf(indices) > 0)
    return op->emitOpError() << "indexes an empty axis";
  return verifyShape(op, what, slices, gatherShape(shapeOf(input), shapeOf(indices), axis));
}

bool accepts(UnaryKind kind, Type element) {
  switch (kind) {
  case UnaryKind::Neg:
  case UnaryKind::Abs:
  case UnaryKind::Sign:
    return !element.isInteger(1);
  case UnaryKind::Not:
    return element.isInteger();
  default:
    return element.isFloat();
  }
}

bool accepts(BinaryKind kind, Type element) {
  switch (kind) {
  case BinaryKind::And:
  case BinaryKind::Or:
  case BinaryKind::Xor:
    return element.isInteger();
  case BinaryKind::Shl:
  case BinaryKind::Shr:
    return element.isInteger() && !element.isInteger(1);
  case BinaryKind::Pow:
    return element.isFloat();
  default:
    return !element.isInteger(1);
  }
}

bool accepts(ScatterKind kind, Type element) {
  return kind == ScatterKind::Replace || !element.isInteger(1);
}

template <typename Op>
LogicalResult verifyKind(Op op) {
  if (accepts(op.getKind(), elementTypeOf(op)))
    return success();
  return op.emitOpError() << stringifyEnum(op.getKind()) << " does not take " << elementTypeOf(op);
}

} // namespace

Operation *NebDialect::materializeConstant(OpBuilder &builder, Attribute value, Type type,
                                           Location loc) {
  auto elements = dyn_cast<DenseIntOrFPElementsAttr>(value);
  return elements ? ConstantOp::create(builder, loc, elements) : nullptr;
}

OpFoldResult ConstantOp::fold(FoldAdaptor) { return getValueAttr(); }

LogicalResult IotaOp::verify() { return verifyAxis(*this, getResult(), getAxis()); }

LogicalResult UnaryOp::verify() { return verifyKind(*this); }

LogicalResult BinaryOp::verify() { return verifyKind(*this); }

LogicalResult ReshapeOp::verify() {
  if (sizeOf(getInput()) == sizeOf(getResult()))
    return success();
  return emitOpError() << "turns " << sizeOf(getInput()) << " elements into "
                       << sizeOf(getResult());
}

LogicalResult TransposeOp::verify() {
  ArrayRef<int64_t> permutation = getPermutation();
  auto axes = llvm::to_vector(llvm::seq(rankOf(getInput())));
  if (!std::ranges::is_permutation(permutation, axes))
    return emitOpError() << formatShape(permutation) << " does not permute " << axes.size()
                         << " axes";
  return verifyShape(
      *this, "the result", getResult(),
      llvm::map_to_vector(permutation, [&](int64_t axis) { return shapeOf(getInput())[axis]; }));
}

LogicalResult BroadcastOp::verify() {
  ArrayRef<int64_t> from = shapeOf(getInput()), to = shapeOf(getResult());
  if (from.size() == to.size() && broadcastShapes(from, to) == Shape(to))
    return success();
  return emitOpError() << "cannot repeat " << formatShape(from) << " into " << formatShape(to);
}

LogicalResult SliceOp::verify() {
  return verifyWindow(*this, getInput(), getResult(), getStarts(), getSteps());
}

LogicalResult PadOp::verify() {
  return verifyWindow(*this, getResult(), getInput(), getStarts(), getSteps());
}

LogicalResult ConcatOp::verify() {
  int64_t axis = getAxis();
  if (failed(verifyAxis(*this, getResult(), axis)))
    return failure();
  Shape expected(shapeOf(getResult()));
  int64_t total = 0;
  for (Value input : getInputs()) {
    if (failed(verifyAxis(*this, input, axis)))
      return failure();
    expected[axis] = shapeOf(input)[axis];
    total += expected[axis];
    if (failed(verifyShape(*this, "an input", input, expected)))
      return failure();
  }
  expected[axis] = total;
  return verifyShape(*this, "the result", getResult(), expected);
}

LogicalResult GatherOp::verify() {
  return verifyIndexing(*this, getInput(), getIndices(), getAxis(), "the result", getResult());
}

LogicalResult ScatterOp::verify() {
  if (failed(verifyKind(*this)))
    return failure();
  return verifyIndexing(*this, getInput(), getIndices(), getAxis(), "updates", getUpdates());
}

LogicalResult ReduceOp::verify() {
  for (int64_t axis : getAxes())
    if (failed(verifyAxis(*this, getInput(), axis)))
      return failure();
  if (llvm::adjacent_find(getAxes(), std::greater_equal()) != getAxes().end())
    return emitOpError() << "axes " << formatShape(getAxes()) << " do not ascend";
  return verifyShape(*this, "the result", getResult(), reduceShape(shapeOf(getInput()), getAxes()));
}

LogicalResult CumsumOp::verify() { return verifyAxis(*this, getInput(), getAxis()); }

LogicalResult MatmulOp::verify() {
  std::optional<Shape> shape =
      matmulShape(shapeOf(getLhs()), shapeOf(getRhs()), getTransposeLhs(), getTransposeRhs());
  if (!shape)
    return emitOpError() << "cannot multiply " << formatShape(shapeOf(getLhs())) << " by "
                         << formatShape(shapeOf(getRhs()));
  if (elementTypeOf(getResult()) != productTypeOf(getLhs()))
    return emitOpError() << "must give " << productTypeOf(getLhs());
  return verifyShape(*this, "the result", getResult(), *shape);
}

} // namespace neb
