// The translator's part for ops that compute.
#include "backends/onnx/Translator.h"

#include <cmath>

using namespace mlir;

namespace neb::onnx_export {

/// Most functions have the dialect's name in ONNX, with a capital.
static std::string capitalized(StringRef name) {
  return name.take_front().upper() + name.drop_front().str();
}

Tensor Translator::emit(UnaryOp op) {
  if (elementTypeOf(op).isInteger(1))
    return apply("Not", tensors.at(op.getInput()));
  Tensor x = operand(op.getInput());
  // Kahan's formulas: the rounding error of `near`, which is close to one, cancels in `ratio`.
  auto correct = [&](const Tensor &near, const Tensor &rough, const Tensor &roughInverse) {
    Tensor ratio = apply("Div", {x, roughInverse});
    Tensor isSmall = test("Less", apply("Abs", x), number(x, 0.5));
    return where(equals(near, 1), x, where(isSmall, apply("Mul", {rough, ratio}), rough));
  };
  switch (op.getKind()) {
  case UnaryKind::Not:
    return apply("BitwiseNot", x);
  case UnaryKind::Rsqrt:
    return apply("Reciprocal", apply("Sqrt", x));
  case UnaryKind::Expm1: {
    Tensor power = apply("Exp", x), lessOne = apply("Sub", {power, number(x, 1)});
    return correct(power, lessOne, apply("Log", power));
  }
  case UnaryKind::Log1p: {
    Tensor sum = apply("Add", {x, number(x, 1)}), logarithm = apply("Log", sum);
    // Optimizers would cancel the ones, were it not for Abs.
    return correct(sum, logarithm, apply("Sub", {apply("Abs", sum), number(x, 1)}));
  }
  default:
    return apply(capitalized(stringifyEnum(op.getKind())), x);
  }
}

Tensor Translator::divideIntegers(const Tensor &x, const Tensor &y, bool givesRemainder) {
  // Processors trap on zero, and on the least integer over minus one.
  Tensor traps = apply("Or", {equals(y, 0), equals(y, -1)});
  Tensor divisor = where(traps, number(y, 1), y), quotient = apply("Div", {x, divisor});
  if (givesRemainder)
    return apply("Sub", {x, apply("Mul", {quotient, divisor})});
  return where(traps, apply("Mul", {x, y}), quotient);
}

Tensor Translator::shift(const Tensor &x, const Tensor &y, unsigned width,
                         std::string_view direction) {
  Type bits = IntegerType::get(context, width, IntegerType::Unsigned);
  Tensor distance = apply("BitwiseAnd", {y, number(y, width - 1)});
  Tensor shifted = apply("BitShift", {graph.cast(x, bits), graph.cast(distance, bits)},
                         {{"direction", direction}});
  return where(test("Equal", distance, y), graph.cast(shifted, x.element), number(x, 0));
}

Tensor Translator::emit(BinaryOp op) {
  BinaryKind kind = op.getKind();
  std::string name = capitalized(stringifyEnum(kind));
  if (elementTypeOf(op).isInteger(1))
    return apply(name, {tensors.at(op.getLhs()), tensors.at(op.getRhs())});
  Tensor x = operand(op.getLhs()), y = operand(op.getRhs());
  switch (kind) {
  case BinaryKind::Div:
    return isFloat(op) ? apply(name, {x, y}) : divideIntegers(x, y, /*givesRemainder=*/false);
  case BinaryKind::Rem:
    return isFloat(op) ? apply("Mod", {x, y}, {{"fmod", int64_t{1}}})
                       : divideIntegers(x, y, /*givesRemainder=*/true);
  case BinaryKind::Max:
  case BinaryKind::Min: {
    Tensor result = apply(name, {x, y});
    for (const auto &[value, tensor] : {std::pair(op.getLhs(), x), std::pair(op.getRhs(), y)}) {
      APFloat known(0.0);
      if (isFloat(op) && (!matchPattern(value, m_ConstantFloat(&known)) || known.isNaN()))
        result = where(test("Equal", tensor, tensor), result, tensor);
    }
    return result;
  }
  case BinaryKind::And:
  case BinaryKind::Or:
  case BinaryKind::Xor:
    return apply("Bitwise" + name, {x, y});
  case BinaryKind::Shl:
  case BinaryKind::Shr:
    return shift(x, y, typeOf(op).getElementTypeBitWidth(),
                 kind == BinaryKind::Shl ? "LEFT" : "RIGHT");
  default:
    return apply(name, {x, y});
  }
}

Tensor Translator::emit(CompareOp op) {
  // In the order of `Predicate`.
  constexpr const char *kNames[] = {"Equal", "Equal", "Less", "LessOrEqual", "Less", "LessOrEqual"};
  Tensor x = operand(op.getLhs()), y = operand(op.getRhs());
  // With AVX-512, OpenVINO's Greater is true of a NaN.
  if (op.getPredicate() == Predicate::Gt || op.getPredicate() == Predicate::Ge)
    std::swap(x, y);
  Tensor result = test(kNames[llvm::to_underlying(op.getPredicate())], x, y);
  return op.getPredicate() == Predicate::Ne ? apply("Not", result) : result;
}

Tensor Translator::emit(SelectOp op) {
  Tensor onTrue = operand(op.getOnTrue()), onFalse = operand(op.getOnFalse());
  return where(tensors.at(op.getCondition()), onTrue, onFalse);
}

Tensor Translator::emit(ConvertOp op) {
  Type element = elementTypeOf(op);
  if (element.isInteger(1))
    return apply("Not", equals(operand(op.getInput()), 0));
  if (isFloat(op) || !isFloat(op.getInput()))
    return tensors.at(op.getInput());

  Tensor x = operand(op.getInput());
  unsigned width = element.getIntOrFloatBitWidth();
  Type wide = IntegerType::get(context, std::max(width, 32U));
  double bound = std::ldexp(1, static_cast<int>(width) - 1);
  Tensor fits = test("Less", apply("Abs", x), number(x, bound));
  Tensor result = graph.cast(where(fits, x, number(x, 0)), wide);
  result = where(test("GreaterOrEqual", x, number(x, bound)), integer(wide, llvm::maxIntN(width)),
                 result);
  return where(test("LessOrEqual", x, number(x, -bound)), integer(wide, llvm::minIntN(width)),
               result);
}

Tensor Translator::reduce(StringRef op, const Tensor &input, Sizes axes) {
  return graph.node(op, {input, list(axes)}, input.element, reduceShape(input.shape, axes));
}

Tensor Translator::foldHalves(StringRef op, Tensor input, int64_t axis) {
  auto resized = [&](int64_t size) {
    Shape shape = input.shape;
    shape[axis] = size;
    return shape;
  };
  auto part = [&](int64_t start, int64_t size) {
    return graph.node("Slice", {input, list(start), list(start + size), list(axis)}, input.element,
                      resized(size));
  };
  while (int64_t half = input.shape[axis] / 2) {
    Tensor folded = apply(op, {part(0, half), part(half, half)});
    input = input.shape[axis] % 2 == 0
                ? folded
                : graph.node("Concat", {folded, part(2 * half, 1)}, input.element,
                             resized(half + 1), {{"axis", axis}});
  }
  return input;
}

Tensor Translator::emit(ReduceOp op) {
  ReduceKind kind = op.getKind();
  Tensor x = wholeOperand(op.getInput());
  // ONNX would take no axes for all of them.
  if (op.getAxes().empty())
    return x;
  bool isArithmetic = kind == ReduceKind::Sum || kind == ReduceKind::Prod;
  // ONNX Runtime reduces integers in f64, which neither wraps round nor holds 64 bits.
  if (isArithmetic && !isFloat(op) && sizeOf(op.getInput()) > 0) {
    for (int64_t axis : op.getAxes())
      x = foldHalves(kind == ReduceKind::Sum ? "Add" : "Mul", x, axis);
    return x;
  }
  Tensor result = reduce("Reduce" + capitalized(stringifyEnum(kind)), x, op.getAxes());
  if (isArithmetic || !isFloat(op))
    return result;
  return apply("Add", {result, reduce("ReduceSum", onlyNaN(x), op.getAxes())});
}

Tensor Translator::emit(CumsumOp op) {
  Tensor x = wholeOperand(op.getInput());
  return graph.node("CumSum", {x, integer(IntegerType::get(context, 64), op.getAxis())}, x.element,
                    x.shape, {{"reverse", int64_t{op.getReverse()}}});
}

Tensor Translator::emit(MatmulOp op) {
  auto factor = [&](Value value, bool isTransposed) {
    auto permutation = llvm::to_vector(llvm::seq(rankOf(value)));
    std::swap(permutation.end()[-1], permutation.end()[-2]);
    return isTransposed ? transpose(wholeOperand(value), permutation) : wholeOperand(value);
  };
  if (sizeOf(op.getLhs()) == 0)
    return number(operand(op.getLhs()), 0);
  return graph.node(
      "MatMul",
      {factor(op.getLhs(), op.getTransposeLhs()), factor(op.getRhs(), op.getTransposeRhs())},
      elementTypeOf(op), shapeOf(op));
}

Tensor Translator::emit(SoftmaxOp op) {
  Tensor x = wholeOperand(op.getInput());
  // Not every runtime's maximum of a row can be minus infinity.
  Tensor open = where(equals(x, -HUGE_VAL), number(x, 0), number(x, 1));
  Tensor isMasked = equals(reduce("ReduceMax", open, rankOf(op) - 1), 0);
  return where(isMasked, number(x, 0), apply("Softmax", x));
}

Tensor Translator::emit(LayerNormOp op) {
  return apply("LayerNormalization",
               {whole(op.getInput()), whole(op.getScale()), whole(op.getBias())},
               {{"epsilon", static_cast<float>(op.getEpsilon())}});
}

} // namespace neb::onnx_export
