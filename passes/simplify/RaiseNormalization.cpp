// Raises the norms in steps: dividing by the root mean square is a bare RMS norm, that of a centred
// value is a bare layer norm, and each then takes in the scale and bias that follow it.
//
//   %r = rsqrt (mean(%x * %x) + 1e-6); %y = %x * %r * %w   =>   %y = rms_norm %x, %w
#include "passes/simplify/Rules.h"

#include <cmath>

using namespace mlir;

namespace neb::simplify {
namespace {

/// What `value` is the mean of along the last axis, or null.
Value matchRowMean(Value value) {
  Product product(value);
  if (product.factors.size() != 1)
    return nullptr;
  Value summed = matchRowReduction(product.factors.front(), ReduceKind::Sum);
  // The divisor is exact, and `n - 1` in its place is another function however wide the row.
  bool isMean = summed && std::abs(product.coefficient * shapeOf(summed).back() - 1) < 1e-6;
  return isMean ? summed : nullptr;
}

/// The epsilon, if `value` is `root(mean(x * x) + epsilon)`.
std::optional<double> matchRootMeanSquare(Value value, UnaryKind root, Value x) {
  Value radicand = matchUnary(skipBroadcast(value), root);
  BinaryOp add = radicand ? matchBinary(radicand, BinaryKind::Add) : nullptr;
  if (!add)
    return std::nullopt;
  for (auto [mean, constant] : eitherOrder(add)) {
    std::optional<double> epsilon = matchSplat(constant);
    Value squares = epsilon >= 0 ? matchRowMean(mean) : nullptr;
    BinaryOp square = squares ? matchBinary(squares, BinaryKind::Mul) : nullptr;
    if (square && square.getLhs() == x && square.getRhs() == x)
      return epsilon;
  }
  return std::nullopt;
}

Value createBareRmsNorm(Builder &b, Value x, double epsilon) {
  return b.create<RmsNormOp>(x.getType(), x, b.splat(shapeOf(x).back(), elementTypeOf(x), 1),
                             epsilon);
}

Value raiseRmsNorm(BinaryOp op, Builder &b) {
  if (op.getKind() == BinaryKind::Div) {
    std::optional<double> epsilon = matchRootMeanSquare(op.getRhs(), UnaryKind::Sqrt, op.getLhs());
    return epsilon ? createBareRmsNorm(b, op.getLhs(), *epsilon) : nullptr;
  }
  if (op.getKind() != BinaryKind::Mul || !isFloat(op.getResult()))
    return nullptr;
  Product product(op);
  for (Value inverse : product.factors)
    for (Value x : product.factors)
      if (std::optional<double> epsilon = matchRootMeanSquare(inverse, UnaryKind::Rsqrt, x))
        return product.rebuild(b, inverse, x, createBareRmsNorm(b, x, *epsilon));
  return nullptr;
}

Value raiseLayerNorm(RmsNormOp op, Builder &b) {
  BinaryOp centring = matchBinary(op.getInput(), BinaryKind::Sub);
  if (!centring || matchRowMean(skipBroadcast(centring.getRhs())) != centring.getLhs())
    return nullptr;
  return b.create<LayerNormOp>(op.getType(), centring.getLhs(), op.getScale(),
                               b.splatLike(op.getScale(), 0), op.getEpsilon());
}

/// The vector that every row of `value` repeats, or null.
Value matchRepeatedRow(Value value) {
  Value row = skipBroadcast(value);
  if (auto reshape = row.getDefiningOp<ReshapeOp>();
      reshape && shapeOf(row).take_back() == shapeOf(reshape.getInput()))
    row = reshape.getInput();
  return shapeOf(row) == shapeOf(value).take_back() ? row : nullptr;
}

Value absorbScaleOrBias(BinaryOp op, Builder &b) {
  constexpr unsigned kScale = 1, kBias = 2;
  bool scales = op.getKind() == BinaryKind::Mul;
  if (!scales && op.getKind() != BinaryKind::Add)
    return nullptr;
  for (auto [normal, other] : eitherOrder(op)) {
    Operation *norm = normal.getDefiningOp();
    Value vector = matchRepeatedRow(other);
    if (!isa<LayerNormOp, RmsNormOp>(norm) || !vector || !normal.hasOneUse())
      continue;
    SmallVector<Value> operands = norm->getOperands();
    bool takesBias = isa<LayerNormOp>(norm);
    if (takesBias && !isSplat(operands[kBias], 0))
      continue;
    if (scales ? isSplat(operands[kScale], 1) : takesBias) {
      operands[scales ? kScale : kBias] = vector;
      return cloneWith(b, norm, operands, shapeOf(normal));
    }
  }
  return nullptr;
}

} // namespace

void addNormalizationRules(RuleSet &rules) {
  rules.add(raiseRmsNorm);
  rules.add(raiseLayerNorm);
  rules.add(absorbScaleOrBias);
}

} // namespace neb::simplify
