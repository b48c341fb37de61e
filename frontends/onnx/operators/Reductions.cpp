// Reductions, running sums, and the search for the largest elements.
#include "frontends/onnx/operators/Common.h"

namespace neb::onnx_import {
namespace {

/// A reduction whose reduced axes keep size one.
using Reducer = Value (*)(Builder &, Value, Sizes);

template <ReduceKind Kind>
Value reduce(Builder &b, Value input, Sizes axes) {
  if (!elementTypeOf(input).isInteger(1))
    return b.reduce(Kind, input, axes);
  Value reduced = b.reduce(Kind, b.convert(input, b.ops.getI32Type()), axes);
  return b.compare(Predicate::Gt, reduced, 0);
}

Value mean(Builder &b, Value input, Sizes axes) { return b.mean(input, axes); }

Value sumOfSquares(Builder &b, Value input, Sizes axes) { return b.sum(b.mul(input, input), axes); }

Value normL1(Builder &b, Value input, Sizes axes) {
  return b.sum(b.unary(UnaryKind::Abs, input), axes);
}

Value normL2(Builder &b, Value input, Sizes axes) {
  // The root's slope at zero is infinite; PyTorch gives a zero vector's norm no gradient.
  Value squares = sumOfSquares(b, input, axes);
  Value isZero = b.compare(Predicate::Eq, squares, 0);
  return b.select(isZero, 0, b.unary(UnaryKind::Sqrt, b.select(isZero, 1, squares)));
}

Value logSum(Builder &b, Value input, Sizes axes) {
  return b.unary(UnaryKind::Log, b.sum(input, axes));
}

Value logSumExp(Builder &b, Value input, Sizes axes) {
  Value largest = b.reduce(ReduceKind::Max, input, axes);
  Value isFinite = b.compare(Predicate::Lt, b.unary(UnaryKind::Abs, largest), kInfinity);
  Value shift = b.select(isFinite, largest, 0);
  return b.add(logSum(b, b.unary(UnaryKind::Exp, b.sub(input, shift)), axes), shift);
}

Value applyKeepDims(Node &node, Builder &b, Value reduced, Sizes axes) {
  if (node.flag("keepdims", true))
    return reduced;
  Shape shape;
  for (int64_t axis : llvm::seq(rankOf(reduced)))
    if (!llvm::is_contained(axes, axis))
      shape.push_back(shapeOf(reduced)[axis]);
  return b.reshape(reduced, shape);
}

template <Reducer Reduce>
Result<Outputs> importReduction(Node &node, Builder &b) {
  Value input = node.input(0);
  NEB_ASSIGN(std::optional<Shape> stated, node.listAttributeOrInput("axes", 1));
  NEB_ASSIGN(Shape axes, resolveAxes(stated.value_or(Shape()), rankOf(input)));
  if (!node.flag("noop_with_empty_axes") && axes.empty())
    llvm::append_range(axes, llvm::seq(rankOf(input)));
  return applyKeepDims(node, b, Reduce(b, input, axes), axes);
}

/// Values in the opposite order. Unlike negation, `not` cannot overflow an integer.
Value invertOrder(Builder &b, Value input) {
  return b.unary(isFloat(input) ? UnaryKind::Neg : UnaryKind::Not, input);
}

template <bool Largest>
Result<Outputs> importArgExtreme(Node &node, Builder &b) {
  Value input = Largest ? node.input(0) : invertOrder(b, node.input(0));
  NEB_ASSIGN(int64_t axis, node.axisOf(input, 0));
  int64_t length = shapeOf(input)[axis];
  if (length == 0)
    return badInput("axis {} is empty", axis);
  if (!node.flag("select_last_index"))
    return applyKeepDims(node, b, b.argmax(input, axis), axis);
  double last = length - 1;
  Value reversed = b.gather(input, b.sub(last, indicesAlong(b, length, 0)), axis);
  return applyKeepDims(node, b, b.sub(last, b.argmax(reversed, axis)), axis);
}

/// Picks one element at a time, which suits the few that routing between experts takes.
Result<Outputs> importTopK(Node &node, Builder &b) {
  constexpr int64_t kMostPicks = 64;
  Value input = node.input(0);
  node.ignoreAttribute("sorted");
  NEB_ASSIGN(int64_t axis, node.axisOf(input, -1));
  NEB_ASSIGN(int64_t count, node.integer(1));
  int64_t most = std::min(kMostPicks, shapeOf(input)[axis]);
  if (count < 1 || count > most)
    return badInput("k = {} is not supported; it must be from 1 to {}", count, most);

  Value keys = node.flag("largest", true) ? input : invertOrder(b, input);
  Value lowest = b.reduce(ReduceKind::Min, keys, axis);
  Value position = indicesAlong(b, shapeOf(input), axis);
  Value isLeft = b.splat(shapeOf(input), b.ops.getI1Type(), 1);
  Values picks;
  while (std::ssize(picks) < count) {
    Value best = b.reduce(ReduceKind::Max, b.select(isLeft, keys, lowest), axis);
    Value isBest = b.binary(BinaryKind::And, isLeft, b.compare(Predicate::Eq, keys, best));
    picks.push_back(b.argmax(b.convert(isBest, b.ops.getI32Type()), axis));
    isLeft = b.binary(BinaryKind::And, isLeft, b.compare(Predicate::Ne, position, picks.back()));
  }
  Value indices = b.concat(picks, axis);
  return Values{gatherElements(b, input, indices, axis), indices};
}

Result<Outputs> importCumSum(Node &node, Builder &b) {
  Value input = node.input(0);
  NEB_ASSIGN(int64_t axis, node.integer(1));
  NEB_ASSIGN(axis, resolveAxis(axis, rankOf(input)));
  bool reverse = node.flag("reverse");
  int64_t length = shapeOf(input)[axis];
  if (node.flag("exclusive") && length > 0) {
    Shape starts(rankOf(input), 0);
    starts[axis] = reverse ? 0 : 1;
    input = b.pad(b.sliceAxis(input, axis, reverse ? 1 : 0, length - 1), starts, shapeOf(input));
  }
  return b.create<CumsumOp>(input, axis, reverse);
}

constexpr llvm::StringLiteral kConstantAxes = "Constant `axes`";
constexpr llvm::StringLiteral kFloatsAndConstantAxes = "Floats only; constant `axes`";

constexpr Operator kOperators[] = {
    {"ArgMax", 1, "N", importArgExtreme<true>},
    {"ArgMin", 1, "N", importArgExtreme<false>},
    {"CumSum", 11, "Ni", importCumSum, "Constant `axis`"},
    {"ReduceL1", 1, "N?i", importReduction<normL1>, kConstantAxes},
    {"ReduceL2", 1, "F?i", importReduction<normL2>, kFloatsAndConstantAxes},
    {"ReduceLogSum", 1, "F?i", importReduction<logSum>, kFloatsAndConstantAxes},
    {"ReduceLogSumExp", 1, "F?i", importReduction<logSumExp>, kFloatsAndConstantAxes},
    {"ReduceMax", 1, "T?i", importReduction<reduce<ReduceKind::Max>>, kConstantAxes},
    {"ReduceMean", 1, "N?i", importReduction<mean>, kConstantAxes},
    {"ReduceMin", 1, "T?i", importReduction<reduce<ReduceKind::Min>>, kConstantAxes},
    {"ReduceProd", 1, "N?i", importReduction<reduce<ReduceKind::Prod>>, kConstantAxes},
    {"ReduceSum", 1, "N?i", importReduction<reduce<ReduceKind::Sum>>, kConstantAxes},
    {"ReduceSumSquare", 1, "N?i", importReduction<sumOfSquares>, kConstantAxes},
    {"TopK", 10, "Ni", importTopK, "Constant `K` of at most 64"},
};

} // namespace

llvm::ArrayRef<Operator> reductionOperators() { return kOperators; }

} // namespace neb::onnx_import
