// Identities of elementwise arithmetic.
//
//   %a = mul %x, 0.5; %b = add %a, 0; %y = mul %b, 3   =>   %y = mul %x, 1.5
#include "passes/simplify/Rules.h"

#include <cmath>

using namespace mlir;

namespace neb::simplify {
namespace {

Value dropNeutralOperand(BinaryOp op, Builder &b) {
  bool isBool = elementTypeOf(op).isInteger(1);
  for (auto [value, other] : eitherOrder(op)) {
    bool isOnRight = other == op.getRhs(), isZero = isSplat(other, 0), isOne = isSplat(other, 1);
    switch (op.getKind()) {
    case BinaryKind::Add:
    case BinaryKind::Sub:
      if (isZero && (isOnRight || op.getKind() == BinaryKind::Add))
        return value;
      break;
    case BinaryKind::Mul:
    case BinaryKind::Div:
      if (isOne && (isOnRight || op.getKind() == BinaryKind::Mul))
        return value;
      break;
    case BinaryKind::And:
    case BinaryKind::Or:
      if (isBool && (isZero || isOne))
        return isOne == (op.getKind() == BinaryKind::And) ? value : other;
      break;
    default:
      break;
    }
  }
  return nullptr;
}

Value expandPower(BinaryOp op, Builder &b) {
  std::optional<double> exponent = matchSplat(op.getRhs());
  if (op.getKind() != BinaryKind::Pow || !exponent)
    return nullptr;
  Value base = op.getLhs();
  if (exponent == 1)
    return base;
  if (exponent == 2)
    return b.mul(base, base);
  if (exponent == 3)
    return b.mul(b.mul(base, base), base);
  if (std::abs(*exponent) == 0.5)
    return b.unary(exponent > 0 ? UnaryKind::Sqrt : UnaryKind::Rsqrt, base);
  return nullptr;
}

Value invertRoot(BinaryOp op, Builder &b) {
  Value square = matchUnary(op.getRhs(), UnaryKind::Sqrt);
  bool applies = op.getKind() == BinaryKind::Div && square && isSplat(op.getLhs(), 1);
  return applies ? b.unary(UnaryKind::Rsqrt, square) : nullptr;
}

/// `(x * a) * b` becomes `x * (a * b)` where one is a power of two, so that nothing rounds anew.
Value mergeScales(BinaryOp op, Builder &b) {
  auto isPowerOfTwo = [](double number) {
    int exponent = 0;
    return std::frexp(number, &exponent) == 0.5;
  };
  if (op.getKind() != BinaryKind::Mul || !isFloat(op.getResult()))
    return nullptr;
  for (auto [scaled, outer] : eitherOrder(op)) {
    BinaryOp earlier = matchBinary(scaled, BinaryKind::Mul);
    std::optional<double> second = matchSplat(outer);
    if (!earlier || !second || !scaled.hasOneUse())
      continue;
    for (auto [value, inner] : eitherOrder(earlier))
      if (std::optional<double> first = matchSplat(inner);
          first && (isPowerOfTwo(*first) || isPowerOfTwo(*second)) &&
          std::isnormal(static_cast<float>(*first * *second)))
        return b.mul(value, *first * *second);
  }
  return nullptr;
}

Value dropDoubleNegation(UnaryOp op, Builder &b) {
  bool inverts = op.getKind() == UnaryKind::Neg || op.getKind() == UnaryKind::Not;
  return inverts ? matchUnary(op.getInput(), op.getKind()) : nullptr;
}

Value resolveSelect(SelectOp op, Builder &b) {
  if (std::optional<double> condition = matchSplat(op.getCondition()))
    return *condition != 0 ? op.getOnTrue() : op.getOnFalse();
  if (op.getOnTrue() == op.getOnFalse())
    return op.getOnTrue();
  Value opposite = matchUnary(op.getCondition(), UnaryKind::Not);
  return opposite ? b.select(opposite, op.getOnFalse(), op.getOnTrue()) : nullptr;
}

/// Every type holds a boolean exactly, so a detour through one changes nothing.
Value mergeConversions(ConvertOp op, Builder &b) {
  if (op.getInput().getType() == op.getType())
    return op.getInput();
  auto earlier = op.getInput().getDefiningOp<ConvertOp>();
  if (!earlier || !elementTypeOf(earlier.getInput()).isInteger(1))
    return nullptr;
  return b.convert(earlier.getInput(), elementTypeOf(op));
}

Value dropZeroBias(AttentionOp op, Builder &b) {
  if (!op.getBias() || !isSplat(op.getBias(), 0))
    return nullptr;
  auto unbiased = cast<AttentionOp>(b.ops.clone(*op));
  unbiased.getBiasMutable().clear();
  return unbiased.getResult();
}

} // namespace

void addArithmeticRules(RuleSet &rules) {
  rules.add(dropNeutralOperand);
  rules.add(expandPower);
  rules.add(invertRoot);
  rules.add(mergeScales);
  rules.add(dropDoubleNegation);
  rules.add(resolveSelect);
  rules.add(mergeConversions);
  rules.add(dropZeroBias);
}

} // namespace neb::simplify
