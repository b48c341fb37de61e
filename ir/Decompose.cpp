#include "ir/Decompose.h"

#include "ir/DefineCodecs.h"
#include "support/Random.h"

#include <llvm/ADT/TypeSwitch.h>

#include <cfloat>
#include <numbers>

using namespace mlir;

namespace neb {
namespace {

using Values = SmallVector<Value, 4>;

/// An unsigned constant as the `i32` with the same bits.
int asSigned(uint32_t bits) { return static_cast<int32_t>(bits); }

Value shiftedByMaximum(Builder &b, Value input) {
  // The floor keeps a row of minus infinities from becoming NaN.
  return b.sub(input, b.max(b.reduce(ReduceKind::Max, input, -1), -FLT_MAX));
}

Values define(Builder &b, GeluOp op) {
  return {b.mul(op.getInput(), buildGeluGate(b, op.getInput(), op.getApproximate()))};
}

Values define(Builder &b, SiluOp op) {
  return {b.mul(op.getInput(), b.unary(UnaryKind::Sigmoid, op.getInput()))};
}

Values define(Builder &b, SoftmaxOp op) {
  Value powers = b.unary(UnaryKind::Exp, shiftedByMaximum(b, op.getInput()));
  Value total = b.sum(powers, -1);
  return {b.mul(powers, b.select(b.compare(Predicate::Eq, total, 0), 0, b.div(1, total)))};
}

Values define(Builder &b, LayerNormOp op) {
  Value normalized = buildNormalized(b, op.getInput(), op.getEpsilon(), /*centered=*/true).values;
  return {b.add(b.mul(normalized, op.getScale()), op.getBias())};
}

Values define(Builder &b, RmsNormOp op) {
  Value normalized = buildNormalized(b, op.getInput(), op.getEpsilon(), /*centered=*/false).values;
  return {b.mul(normalized, op.getScale())};
}

Values define(Builder &b, ArgmaxOp op) {
  Value input = op.getInput();
  int64_t axis = op.getAxis();
  Value largest = b.compare(Predicate::Eq, input, b.reduce(ReduceKind::Max, input, axis));
  Value candidates = b.select(largest, b.iota(shapeOf(input), b.ops.getI32Type(), axis),
                              static_cast<double>(shapeOf(input)[axis] - 1));
  return {b.convert(b.reduce(ReduceKind::Min, candidates, axis), b.ops.getI64Type())};
}

/// With z = logits - max(logits), of [..., classes], the loss is log(sum(exp(z))) - z[label].
Values define(Builder &b, CrossEntropyOp op) {
  Value shifted = shiftedByMaximum(b, op.getLogits());
  Value logTotal = b.unary(UnaryKind::Log, b.sum(b.unary(UnaryKind::Exp, shifted), -1));
  Value picked = b.sum(b.select(buildOneHot(b, shifted, op.getLabels()), shifted, 0), -1);
  Value counted = b.compare(Predicate::Ge, b.unsqueeze(op.getLabels(), -1), 0);
  return {b.reshape(b.select(counted, b.sub(logTotal, picked), 0), shapeOf(op))};
}

Values define(Builder &b, DropoutOp op) {
  Value key = buildElementKeys(b, op.getKeys(), op.getStream(), shapeOf(op));
  // Flipping the top bit turns the unsigned comparison into a signed one.
  constexpr uint32_t kTopBit = 1U << 31;
  Value dropped = b.compare(Predicate::Lt, b.binary(BinaryKind::Xor, key, asSigned(kTopBit)),
                            asSigned(dropThreshold(op.getRate()) ^ kTopBit));
  return {b.select(dropped, 0, b.mul(op.getInput(), 1 / (1 - op.getRate())))};
}

/// Multiplies what attention has computed by one of its operands, in the type of that.
Value multiplyBy(Builder &b, Value computed, Value factor, bool transposeComputed = false) {
  return b.matmul(b.convert(computed, elementTypeOf(factor)), factor, transposeComputed);
}

/// P [B, H, Q, K] = softmax(scale query [B, H, Q, D] x key [B, H, K, D]^T + bias)
template <typename Op>
Value attentionProbabilities(Builder &b, Op op) {
  Value scores = b.mul(b.matmul(op.getQuery(), op.getKey(), false, true), op.getScale());
  if (op.getBias())
    scores = b.add(scores, op.getBias());
  if (op.getCausal()) {
    auto position = [&](int64_t axis) { return b.iota(shapeOf(scores), b.ops.getI32Type(), axis); };
    Value query = position(2), key = position(3);
    scores = b.select(b.compare(Predicate::Le, key, query), scores, -HUGE_VAL);
  }
  return b.create<SoftmaxOp>(scores);
}

template <typename Op>
Value attentionDropout(Builder &b, Op op, Value input) {
  if (!op.getDropoutKeys())
    return input;
  return b.create<DropoutOp>(input, op.getDropoutKeys(), op.getRate(), op.getStream());
}

Values define(Builder &b, AttentionOp op) {
  return {multiplyBy(b, attentionDropout(b, op, attentionProbabilities(b, op)), op.getValue())};
}

/// With g [B, H, Q, E] the result's gradient, dP = dropout(g x value^T) and dS are [B, H, Q, K].
Values define(Builder &b, AttentionGradOp op) {
  Value probabilities = attentionProbabilities(b, op);
  Value ofProbabilities =
      attentionDropout(b, op, b.matmul(op.getGradient(), op.getValue(), false, true));
  Value ofScores = buildSoftmaxGradient(b, probabilities, ofProbabilities);
  Value ofProducts = b.mul(ofScores, op.getScale());
  Values gradients = {
      multiplyBy(b, ofProducts, op.getKey()),         // dquery = scale dS x key
      multiplyBy(b, ofProducts, op.getQuery(), true), // dkey = scale dS^T x query
      // dvalue = dropout(P)^T x g
      multiplyBy(b, attentionDropout(b, op, probabilities), op.getGradient(), true)};
  if (op.getBiasGradient())
    gradients.push_back(ofScores);
  return gradients;
}

} // namespace

Normalized buildNormalized(Builder &b, Value input, double epsilon, bool centered) {
  if (centered)
    input = b.sub(input, b.mean(input, -1));
  Value factor = b.unary(UnaryKind::Rsqrt, b.add(b.mean(b.mul(input, input), -1), epsilon));
  return {b.mul(input, factor), factor};
}

Value buildGeluGate(Builder &b, Value input, bool approximate) {
  Value curve;
  if (approximate) {
    Value slope =
        b.add(b.mul(b.mul(input, input), kGeluTanhScale * kGeluTanhCubic), kGeluTanhScale);
    curve = b.unary(UnaryKind::Tanh, b.mul(input, slope));
  } else {
    curve = b.unary(UnaryKind::Erf, b.mul(input, 1 / std::numbers::sqrt2));
  }
  return b.add(b.mul(curve, 0.5), 0.5);
}

Value buildOneHot(Builder &b, Value logits, Value labels) {
  Type index = b.ops.getI32Type();
  Value named = b.convert(b.unsqueeze(labels, -1), index);
  return b.compare(Predicate::Eq, b.iota(shapeOf(logits), index, -1), named);
}

Value buildSoftmaxGradient(Builder &b, Value result, Value gradient) {
  return b.mul(result, b.sub(gradient, b.sum(b.mul(gradient, result), -1)));
}

Value buildDerivedKey(Builder &b, Value key, Operand counter) {
  auto stir = [&](Value bits, int shift) {
    return b.binary(BinaryKind::Xor, bits, b.binary(BinaryKind::Shr, bits, shift));
  };
  Value count = counter.tensor ? counter.tensor : b.splatLike(key, counter.number);
  Value bits = b.add(key, b.mul(b.add(count, 1), asSigned(kCounterStep)));
  bits = b.mul(stir(bits, 16), asSigned(kMixFirst));
  bits = b.mul(stir(bits, 15), asSigned(kMixSecond));
  return stir(bits, 16);
}

Value buildElementKeys(Builder &b, Value rowKeys, uint32_t stream, ArrayRef<int64_t> shape) {
  Shape covered(shape.size(), 1);
  covered[0] = shape[0];
  Value key = buildDerivedKey(b, b.reshape(rowKeys, covered), asSigned(stream));
  for (size_t axis = 1; axis < shape.size(); ++axis) {
    covered[axis] = shape[axis];
    key = buildDerivedKey(b, key, b.iota(covered, b.ops.getI32Type(), axis));
  }
  return key;
}

bool decompose(Operation *op) {
  OpBuilder ops(op);
  Builder b(ops, op->getLoc());
  Values results = llvm::TypeSwitch<Operation *, Values>(op)
                       .Case<GeluOp, SiluOp, SoftmaxOp, LayerNormOp, RmsNormOp, ArgmaxOp,
                             CrossEntropyOp, DropoutOp, AttentionOp, AttentionGradOp>(
                           [&](auto composite) { return define(b, composite); })
                       .Default([&](Operation *other) { return defineCodec(b, other); });
  if (results.empty())
    return false;
  op->replaceAllUsesWith(results);
  op->erase();
  return true;
}

void decomposeAll(Operation *root, function_ref<bool(Operation *)> keep) {
  for (bool changed = true; changed;) {
    changed = false;
    root->walk([&](Operation *op) { changed |= op != root && !keep(op) && decompose(op); });
  }
}

} // namespace neb
