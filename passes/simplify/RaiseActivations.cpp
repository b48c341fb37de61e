// Raises softmax, GELU and SiLU.
//
//   %e = exp %x; %s = reduce sum %e; %y = div %e, (broadcast %s)   =>   %y = softmax %x
#include "passes/simplify/Rules.h"

#include <numbers>

using namespace mlir;

namespace neb::simplify {
namespace {

/// `exp(x) / sum(exp(x))`, where `x` may have had its maximum subtracted.
Value raiseSoftmax(BinaryOp op, Builder &b) {
  Value input = matchUnary(op.getLhs(), UnaryKind::Exp);
  if (op.getKind() != BinaryKind::Div || !input ||
      matchRowReduction(skipBroadcast(op.getRhs()), ReduceKind::Sum) != op.getLhs())
    return nullptr;
  return b.create<SoftmaxOp>(input);
}

/// `neb.softmax` takes each row's largest out by itself.
Value dropShift(SoftmaxOp op, Builder &b) {
  BinaryOp shift = matchBinary(op.getInput(), BinaryKind::Sub);
  if (!shift || matchRowReduction(skipBroadcast(shift.getRhs()), ReduceKind::Max) != shift.getLhs())
    return nullptr;
  return b.create<SoftmaxOp>(shift.getLhs());
}

/// Exporters turn the NaNs of a row that is masked whole into zeros, which `neb.softmax` gives.
Value dropNaNGuard(SelectOp op, Builder &b) {
  Value value = op.getOnFalse();
  auto test = op.getCondition().getDefiningOp<CompareOp>();
  bool isGuard = test && test.getPredicate() == Predicate::Ne && test.getLhs() == value &&
                 test.getRhs() == value && isSplat(op.getOnTrue(), 0);
  return isGuard && value.getDefiningOp<SoftmaxOp>() ? value : nullptr;
}

/// The coefficients of a polynomial of at most degree three, the constant one first.
using Cubic = std::array<double, 4>;

std::optional<Cubic> multiply(const Cubic &lhs, const Cubic &rhs) {
  Cubic product = {};
  for (auto [i, left] : llvm::enumerate(lhs)) {
    for (auto [j, right] : llvm::enumerate(rhs)) {
      if (i + j < product.size())
        product[i + j] += left * right;
      else if (left * right != 0)
        return std::nullopt;
    }
  }
  return product;
}

/// `value` as a polynomial in `x`, however it is factored.
std::optional<Cubic> matchCubic(Value value, Value x, int depthLeft = 6) {
  if (value == x)
    return Cubic{0, 1};
  if (std::optional<double> number = matchSplat(value))
    return Cubic{*number};
  auto op = value.getDefiningOp<BinaryOp>();
  if (!op || depthLeft == 0)
    return std::nullopt;
  std::optional<Cubic> lhs = matchCubic(op.getLhs(), x, depthLeft - 1);
  std::optional<Cubic> rhs = lhs ? matchCubic(op.getRhs(), x, depthLeft - 1) : std::nullopt;
  if (!rhs)
    return std::nullopt;
  if (op.getKind() == BinaryKind::Mul)
    return multiply(*lhs, *rhs);
  if (op.getKind() == BinaryKind::Div && matchSplat(op.getRhs()))
    return multiply(*lhs, {1 / rhs->front()});
  if (op.getKind() != BinaryKind::Add)
    return std::nullopt;
  for (auto [sum, term] : llvm::zip(*lhs, *rhs))
    sum += term;
  return lhs;
}

bool isCubic(Value value, Value x, const Cubic &expected) {
  std::optional<Cubic> found = value ? matchCubic(value, x) : std::nullopt;
  return found && llvm::equal(*found, expected, isClose);
}

/// Whether `gate` is `1 + function(argument)`, with that polynomial in `x` as its argument.
bool isGeluGate(Value gate, Value x, UnaryKind function, const Cubic &argument) {
  BinaryOp add = matchBinary(gate, BinaryKind::Add);
  return add && llvm::any_of(eitherOrder(add), [&](std::pair<Value, Value> terms) {
           return isSplat(terms.first, 1) &&
                  isCubic(matchUnary(terms.second, function), x, argument);
         });
}

/// Both activations multiply `x` by a gate that is a function of `x`.
Value raiseGatedActivation(BinaryOp op, Builder &b) {
  constexpr double kTanhSlope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr Cubic kErfArgument = {0, 1 / std::numbers::sqrt2};
  constexpr Cubic kTanhArgument = {0, kTanhSlope, 0, kTanhSlope * 0.044715};
  if (op.getKind() != BinaryKind::Mul || !isFloat(op.getResult()))
    return nullptr;
  Product product(op);
  for (Value gate : product.factors) {
    for (Value x : product.factors) {
      if (matchUnary(gate, UnaryKind::Sigmoid) == x)
        return product.rebuild(b, gate, x, b.create<SiluOp>(x));
      bool isApproximate = isGeluGate(gate, x, UnaryKind::Tanh, kTanhArgument);
      if (isApproximate || isGeluGate(gate, x, UnaryKind::Erf, kErfArgument)) {
        // GELU includes a half, which may be in this product or follow it.
        product.coefficient *= 2;
        return product.rebuild(b, gate, x, b.create<GeluOp>(x, isApproximate));
      }
    }
  }
  return nullptr;
}

} // namespace

void addActivationRules(RuleSet &rules) {
  rules.add(raiseSoftmax);
  rules.add(dropShift);
  rules.add(dropNaNGuard);
  rules.add(raiseGatedActivation);
}

} // namespace neb::simplify
