// These rules compute cheap parts of the forward pass again, so that only an op's input is saved.
// In the formulas, g is the gradient of the op's result, and dx that of its operand x.

#include "ir/Attention.h"
#include "ir/Decompose.h"
#include "ir/Surveys.h"
#include "passes/autodiff/Rules.h"

#include <numbers>

using namespace mlir;

namespace neb {
namespace {

/// y = x gate(x), so dx = g (gate + x gate'). The exact gate's slope is the normal density. The
/// approximate gate is sigmoid(2u) with u = a (x + c x^3), so its slope is 2u' gate (1 - gate).
void rule(GeluOp op, Pullback &p) {
  using namespace std::numbers;
  Value x = op.getInput(), square = p.mul(x, x);
  Value gate = buildGeluGate(p, x, op.getApproximate()), gateSlope;
  if (op.getApproximate()) {
    Value inner = p.add(p.mul(square, 6 * kGeluTanhScale * kGeluTanhCubic), 2 * kGeluTanhScale);
    gateSlope = p.mul(p.mul(gate, p.sub(1, gate)), inner);
  } else {
    gateSlope = p.mul(p.unary(UnaryKind::Exp, p.mul(square, -0.5)), inv_sqrtpi / sqrt2);
  }
  p.give(x, p.mul(p.gradient, p.add(gate, p.mul(x, gateSlope))));
}

/// y = x gate with gate = sigmoid(x), so dx = g gate (1 + x (1 - gate)).
void rule(SiluOp op, Pullback &p) {
  Value x = op.getInput(), gate = p.unary(UnaryKind::Sigmoid, x);
  p.give(x, p.mul(p.gradient, p.mul(gate, p.add(p.mul(x, p.sub(1, gate)), 1))));
}

void rule(SoftmaxOp op, Pullback &p) {
  p.give(op.getInput(), buildSoftmaxGradient(p, op, p.gradient));
}

/// y = scale v, with the normalized values v [..., N] and the inverse deviation r [..., 1]. With
/// dv = g scale, dx = r (dv - v mean(dv v) - mean(dv)). Only a centred norm has the last term.
void pullBackNorm(Pullback &p, Value input, Value scale, double epsilon, bool centered) {
  auto [values, inverseDeviation] = buildNormalized(p, input, epsilon, centered);
  p.give(scale, p.sumTo(p.mul(p.gradient, values), shapeOf(scale)));
  Value ofValues = p.mul(p.gradient, scale);
  Value across = p.sub(ofValues, p.mul(values, p.mean(p.mul(ofValues, values), -1)));
  if (centered)
    across = p.sub(across, p.mean(ofValues, -1));
  p.give(input, p.mul(across, inverseDeviation));
}

void rule(LayerNormOp op, Pullback &p) {
  p.give(op.getBias(), p.sumTo(p.gradient, shapeOf(op.getBias())));
  pullBackNorm(p, op.getInput(), op.getScale(), op.getEpsilon(), /*centered=*/true);
}

void rule(RmsNormOp op, Pullback &p) {
  pullBackNorm(p, op.getInput(), op.getScale(), op.getEpsilon(), /*centered=*/false);
}

/// dlogits [..., classes] = g [...] (softmax(logits) - onehot(label)), or zero for no label.
void rule(CrossEntropyOp op, Pullback &p) {
  Value logits = op.getLogits(), labels = op.getLabels();
  Value weight = p.select(p.compare(Predicate::Ge, labels, 0), p.gradient, 0);
  Value wanted = p.convert(buildOneHot(p, logits, labels), elementTypeOf(logits));
  p.give(logits, p.mul(p.sub(p.create<SoftmaxOp>(logits), wanted), p.unsqueeze(weight, -1)));
}

void rule(DropoutOp op, Pullback &p) {
  p.give(op.getInput(),
         p.create<DropoutOp>(p.gradient, op.getKeys(), op.getRate(), op.getStream()));
}

void rule(RotaryOp op, Pullback &p) {
  Value x = op.getInput(), g = p.gradient;
  p.give(x, p.create<RotaryOp>(g, op.getCos(), op.getSin(), !op.getTransposed()));
  p.give(op.getCos(), p.mul(g, x));
  if (op.getTransposed())
    std::swap(g, x);
  p.give(op.getSin(), p.mul(g, buildQuarterTurn(p, x)));
}

/// The log-sum-exp's gradient reaches each score in proportion to its probability, just as the mean
/// gradient does, but with the opposite sign.
void rule(AttentionOp op, Pullback &p) {
  Value g = p.gradient ? p.gradient : p.splatLike(op.getResult(), 0), mean;
  if (Value ofTerms = op.getLogSumExp() ? p.gradientOf(op.getLogSumExp()) : Value()) {
    mean = p.sum(p.mul(g, op.getResult()), -1);
    mean = p.sub(mean, p.reshape(p.sliceAxis(ofTerms, 0, 1, 1), shapeOf(mean)));
  }
  AttentionGradOp gradients =
      buildAttentionGradient(p, op, g, op.getBias() && p.needs(op.getBias()));
  if (mean) {
    gradients.getLogSumExpMutable().assign(op.getLogSumExp());
    gradients.getMeanGradientMutable().assign(mean);
  }
  for (auto [operand, gradient] : llvm::zip(op->getOperands(), gradients->getResults()))
    p.give(operand, sumOverSharers(p, gradient, operand));
}

void rule(RoutedMatmulOp op, Pullback &p) {
  Value lhs = op.getLhs(), rhs = op.getRhs(), g = p.gradient;
  p.give(lhs, p.routedMatmul(g, rhs, op.getChoices(), !op.getTransposeRhs()));
  if (op.getTransposeRhs())
    std::swap(lhs, g);
  p.give(rhs, p.create<RoutedOuterOp>(rhs.getType(), lhs, g, op.getChoices()));
}

void rule(GatedDeltaOp op, Pullback &p) {
  auto gradients = p.create<GatedDeltaGradOp>(
      op.getOperandTypes(), ValueRange{p.gradient, op.getQuery(), op.getKey(), op.getValue(),
                                       op.getDecay(), op.getStrength()});
  for (auto [operand, gradient] : llvm::zip_equal(op->getOperands(), gradients->getResults()))
    p.give(operand, gradient);
}

void rule(WholeBatchOp op, Pullback &p) {
  Value places = op.getPlaces();
  Value own = p.gather(p.gradient, p.add(places, static_cast<double>(op.getFirst())), 0);
  p.give(op.getInput(), p.mul(buildWithoutFillers(p, own, places), op.getFactor()));
}

} // namespace

void attachCompositeRules(MLIRContext &context) {
  attachRule<GeluOp, rule>(context);
  attachRule<SiluOp, rule>(context);
  attachRule<SoftmaxOp, rule>(context);
  attachRule<LayerNormOp, rule>(context);
  attachRule<RmsNormOp, rule>(context);
  attachRule<CrossEntropyOp, rule>(context);
  attachRule<DropoutOp, rule>(context);
  attachRule<RotaryOp, rule>(context);
  attachRule<AttentionOp, rule>(context);
  attachRule<RoutedMatmulOp, rule>(context);
  attachRule<GatedDeltaOp, rule>(context);
  attachRule<WholeBatchOp, rule>(context);
}

} // namespace neb
