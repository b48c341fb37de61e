// Elementwise arithmetic, comparisons, logic and casts.
#include "frontends/onnx/operators/Common.h"

namespace neb::onnx_import {
namespace {

template <UnaryKind Kind>
Result<Outputs> importUnary(Node &node, Builder &b) {
  return b.unary(Kind, node.input(0));
}

/// Combines any number of inputs, from the left.
template <BinaryKind Kind>
Result<Outputs> importBinary(Node &node, Builder &b) {
  Values inputs = node.inputs();
  NEB_TRY(commonShape(inputs));
  Value result = inputs.front();
  for (Value input : llvm::drop_begin(inputs))
    result = b.binary(Kind, result, input);
  return result;
}

template <Predicate Kind>
Result<Outputs> importComparison(Node &node, Builder &b) {
  NEB_TRY(commonShape(node.inputs()));
  return b.compare(Kind, node.input(0), node.input(1));
}

Result<Outputs> importMean(Node &node, Builder &b) {
  NEB_ASSIGN(Outputs sum, importBinary<BinaryKind::Add>(node, b));
  return b.div(sum.bindings.front().tensor, static_cast<double>(node.inputs().size()));
}

Result<Outputs> importReciprocal(Node &node, Builder &b) { return b.div(1, node.input(0)); }

Result<Outputs> importTan(Node &node, Builder &b) {
  Value sine = b.unary(UnaryKind::Sin, node.input(0));
  return b.div(sine, b.unary(UnaryKind::Cos, node.input(0)));
}

/// `sinh` subtracts the two exponentials, so it takes `expm1` to stay exact near zero.
template <UnaryKind Exponential, BinaryKind Combine>
Result<Outputs> importHyperbolic(Node &node, Builder &b) {
  Value rising = b.unary(Exponential, node.input(0));
  Value falling = b.unary(Exponential, b.unary(UnaryKind::Neg, node.input(0)));
  return b.mul(b.binary(Combine, rising, falling), 0.5);
}

Result<Outputs> importAtanh(Node &node, Builder &b) {
  Value above = b.unary(UnaryKind::Log1p, node.input(0));
  Value below = b.unary(UnaryKind::Log1p, b.unary(UnaryKind::Neg, node.input(0)));
  return b.mul(b.sub(above, below), 0.5);
}

Result<Outputs> importMod(Node &node, Builder &b) {
  NEB_TRY(commonShape(node.inputs()));
  Value divisor = node.input(1);
  Value remainder = b.binary(BinaryKind::Rem, node.input(0), divisor);
  if (node.flag("fmod"))
    return remainder;
  // As in Python, the result takes the divisor's sign.
  Value isNegative = b.compare(Predicate::Lt, remainder, 0);
  Value differs = b.binary(BinaryKind::Xor, isNegative, b.compare(Predicate::Lt, divisor, 0));
  Value wraps = b.binary(BinaryKind::And, differs, b.compare(Predicate::Ne, remainder, 0));
  return b.select(wraps, b.add(remainder, divisor), remainder);
}

/// Exact, by repeated squaring. From the exponent 64 on, only the bases -1, 0 and 1 stay in range,
/// and for those only its parity matters.
Value integerPower(Builder &b, Value base, Value exponent) {
  exponent = b.min(exponent, b.add(b.binary(BinaryKind::And, exponent, 1), 62));
  Value power = b.splatLike(base, 1);
  for (int bit = 1; bit < 64; bit *= 2) {
    Value isSet = b.compare(Predicate::Ne, b.binary(BinaryKind::And, exponent, bit), 0);
    power = b.mul(power, b.select(isSet, base, 1));
    base = b.mul(base, base);
  }
  return power;
}

Result<Outputs> importPow(Node &node, Builder &b) {
  NEB_TRY(commonShape(node.inputs()));
  Value base = node.input(0), exponent = node.input(1);
  if (!isFloat(base) && !isFloat(exponent))
    return integerPower(b, base, exponent);
  Value real = b.convert(base, b.ops.getF32Type());
  Value power = b.binary(BinaryKind::Pow, real, b.convert(exponent, b.ops.getF32Type()));
  return b.convert(power, elementTypeOf(base));
}

Result<Outputs> importIsNaN(Node &node, Builder &b) {
  return b.compare(Predicate::Ne, node.input(0), node.input(0));
}

Result<Outputs> importIsInf(Node &node, Builder &b) {
  Value found = b.splat(shapeOf(node.input(0)), b.ops.getI1Type(), 0);
  for (auto [name, value] :
       {std::pair("detect_positive", kInfinity), {"detect_negative", -kInfinity}})
    if (node.flag(name, true))
      found = b.binary(BinaryKind::Or, found, b.compare(Predicate::Eq, node.input(0), value));
  return found;
}

Result<Outputs> importWhere(Node &node, Builder &b) {
  NEB_TRY(commonShape(node.inputs()));
  return b.select(node.input(0), node.input(1), node.input(2));
}

/// A value on a bound keeps its gradient, as in PyTorch, which `max` and `min` would not ensure.
Result<Outputs> importClip(Node &node, Builder &b) {
  NEB_TRY(commonShape(node.inputs()));
  Value result = node.input(0);
  if (Value least = node.input(1))
    result = b.select(b.compare(Predicate::Lt, result, least), least, result);
  if (Value most = node.input(2))
    result = b.select(b.compare(Predicate::Gt, result, most), most, result);
  return result;
}

void ignoreFloat8Attributes(Node &node) {
  node.ignoreAttribute("saturate");
  node.ignoreAttribute("round_mode");
}

Result<Outputs> importCast(Node &node, Builder &b) {
  ignoreFloat8Attributes(node);
  // Older exporters pass masks around as uint8.
  constexpr int64_t kUint8 = 2;
  if (node.intAttribute("to") == kUint8 && elementTypeOf(node.input(0)).isInteger(1))
    return b.convert(node.input(0), b.ops.getI8Type());
  NEB_ASSIGN(mlir::Type type, node.typeAttribute("to"));
  if (!type)
    return badInput("the attribute to is missing");
  return b.convert(node.input(0), type);
}

Result<Outputs> importCastLike(Node &node, Builder &b) {
  ignoreFloat8Attributes(node);
  return b.convert(node.input(0), elementTypeOf(node.input(1)));
}

constexpr Operator kOperators[] = {
    {"Abs", 6, "N", importUnary<UnaryKind::Abs>},
    {"Add", 7, "NN", importBinary<BinaryKind::Add>},
    {"And", 7, "bb", importBinary<BinaryKind::And>},
    {"Atanh", 9, "F", importAtanh},
    {"BitwiseAnd", 18, "ZZ", importBinary<BinaryKind::And>},
    {"BitwiseNot", 18, "Z", importUnary<UnaryKind::Not>},
    {"BitwiseOr", 18, "ZZ", importBinary<BinaryKind::Or>},
    {"BitwiseXor", 18, "ZZ", importBinary<BinaryKind::Xor>},
    {"Cast", 6, "T", importCast, "A cast between float types does not round"},
    {"CastLike", 15, "tt", importCastLike, "As `Cast`"},
    {"Ceil", 6, "F", importUnary<UnaryKind::Ceil>},
    {"Clip", 11, "N?NN", importClip},
    {"Cos", 7, "F", importUnary<UnaryKind::Cos>},
    {"Cosh", 9, "F", importHyperbolic<UnaryKind::Exp, BinaryKind::Add>},
    {"Div", 7, "NN", importBinary<BinaryKind::Div>},
    {"Equal", 7, "TT", importComparison<Predicate::Eq>},
    {"Erf", 9, "F", importUnary<UnaryKind::Erf>},
    {"Exp", 6, "F", importUnary<UnaryKind::Exp>},
    {"Expm1", 29, "F", importUnary<UnaryKind::Expm1>},
    {"Floor", 6, "F", importUnary<UnaryKind::Floor>},
    {"Greater", 7, "NN", importComparison<Predicate::Gt>},
    {"GreaterOrEqual", 12, "NN", importComparison<Predicate::Ge>},
    {"IsInf", 10, "F", importIsInf},
    {"IsNaN", 9, "F", importIsNaN},
    {"Less", 7, "NN", importComparison<Predicate::Lt>},
    {"LessOrEqual", 12, "NN", importComparison<Predicate::Le>},
    {"Log", 6, "F", importUnary<UnaryKind::Log>},
    {"Log1p", 29, "F", importUnary<UnaryKind::Log1p>},
    {"Max", 6, "N*", importBinary<BinaryKind::Max>},
    {"Mean", 6, "F*", importMean},
    {"Min", 6, "N*", importBinary<BinaryKind::Min>},
    {"Mod", 10, "NN", importMod},
    {"Mul", 7, "NN", importBinary<BinaryKind::Mul>},
    {"Neg", 6, "N", importUnary<UnaryKind::Neg>},
    {"Not", 1, "b", importUnary<UnaryKind::Not>},
    {"Or", 7, "bb", importBinary<BinaryKind::Or>},
    {"Pow", 7, "nn", importPow},
    {"Reciprocal", 6, "F", importReciprocal},
    {"Round", 11, "F", importUnary<UnaryKind::Round>},
    {"Sign", 9, "N", importUnary<UnaryKind::Sign>},
    {"Sin", 7, "F", importUnary<UnaryKind::Sin>},
    {"Sinh", 9, "F", importHyperbolic<UnaryKind::Expm1, BinaryKind::Sub>},
    {"Sqrt", 6, "F", importUnary<UnaryKind::Sqrt>},
    {"Sub", 7, "NN", importBinary<BinaryKind::Sub>},
    {"Sum", 6, "F*", importBinary<BinaryKind::Add>},
    {"Tan", 7, "F", importTan},
    {"Where", 9, "bTT", importWhere},
    {"Xor", 7, "bb", importBinary<BinaryKind::Xor>},
};

} // namespace

llvm::ArrayRef<Operator> arithmeticOperators() { return kOperators; }

} // namespace neb::onnx_import
