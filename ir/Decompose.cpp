#include "ir/Decompose.h"

#include "ir/DefineDelta.h"

#include "ir/Attention.h"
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

/// The floor keeps a row of minus infinities from becoming NaN.
Value largestOf(Builder &b, Value input) {
  return b.max(b.reduce(ReduceKind::Max, input, -1), -FLT_MAX);
}

Value powersOf(Builder &b, Value input, Value largest) {
  return b.unary(UnaryKind::Exp, b.sub(input, largest));
}

Values define(Builder &b, GeluOp op) {
  return {b.mul(op.getInput(), buildGeluGate(b, op.getInput(), op.getApproximate()))};
}

Values define(Builder &b, SiluOp op) {
  return {b.mul(op.getInput(), b.unary(UnaryKind::Sigmoid, op.getInput()))};
}

Values define(Builder &b, SoftmaxOp op) {
  Value powers = powersOf(b, op.getInput(), largestOf(b, op.getInput()));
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

/// With z = logits - max(logits), of [..., classes], the loss is log(sum(exp(z))) - z[label]. No
/// reduction but that sum waits for the maximum, and the sum is the one that softmax makes too.
Values define(Builder &b, CrossEntropyOp op) {
  Value logits = op.getLogits(), largest = largestOf(b, logits);
  Value logTotal = b.unary(UnaryKind::Log, b.sum(powersOf(b, logits, largest), -1));
  Value picked = b.sum(b.select(buildOneHot(b, logits, op.getLabels()), logits, 0), -1);
  Value isClass = b.compare(Predicate::Lt, b.unsqueeze(op.getLabels(), -1),
                            static_cast<double>(shapeOf(logits).back()));
  picked = b.select(isClass, b.sub(picked, largest), 0);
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

Values define(Builder &b, RotaryOp op) {
  Value x = op.getInput(), straight = b.mul(x, op.getCos());
  if (op.getTransposed())
    return {b.sub(straight, buildQuarterTurn(b, b.mul(x, op.getSin())))};
  return {b.add(straight, b.mul(buildQuarterTurn(b, x), op.getSin()))};
}

/// Keys or values, with each head repeated for the heads of `query` that share it.
Value repeatHeads(Builder &b, Value shared, Value query) {
  ArrayRef<int64_t> from = shapeOf(shared);
  int64_t heads = shapeOf(query)[1];
  if (from[1] == heads)
    return shared;
  Value repeated =
      b.broadcast(b.unsqueeze(shared, 2), {from[0], from[1], heads / from[1], from[2], from[3]});
  return b.reshape(repeated, {from[0], heads, from[2], from[3]});
}

/// Both are [B, H, Q, K].
struct Scores {
  Value values; ///< What the softmax takes.
  Value capped; ///< tanh(scale query x key^T / cap), if there is a cap.
};

template <typename Op>
Scores attentionScores(Builder &b, Op op) {
  Value key = repeatHeads(b, op.getKey(), op.getQuery()), capped;
  Value scores = b.mul(b.matmul(op.getQuery(), key, false, true), op.getScale());
  if (op.getCap() > 0) {
    capped = b.unary(UnaryKind::Tanh, b.mul(scores, 1 / op.getCap()));
    scores = b.mul(capped, op.getCap());
  }
  if (op.getBias())
    scores = b.add(scores, op.getBias());
  auto position = [&](int64_t axis) { return b.iota(shapeOf(scores), b.ops.getI32Type(), axis); };
  auto hideUnless = [&](Value seen) { scores = b.select(seen, scores, -HUGE_VAL); };
  if (op.getCausal()) {
    Value query = position(2);
    hideUnless(b.compare(Predicate::Le, position(3), query));
  }
  if (op.getWindow() > 0) {
    Value query = position(2), distance = b.unary(UnaryKind::Abs, b.sub(position(3), query));
    hideUnless(b.compare(Predicate::Lt, distance, static_cast<double>(op.getWindow())));
  }
  return {scores, capped};
}

template <typename Op>
Value attentionDropout(Builder &b, Op op, Value input) {
  if (!op.getDropoutKeys())
    return input;
  return b.create<DropoutOp>(input, op.getDropoutKeys(), op.getRate(), op.getStream());
}

Values define(Builder &b, AttentionOp op) {
  Value scores = attentionScores(b, op).values;
  Value weights = attentionDropout(b, op, b.create<SoftmaxOp>(scores));
  Values results = {multiplyBy(b, weights, repeatHeads(b, op.getValue(), op.getQuery()))};
  if (op.getLogSumExp()) {
    Value largest = largestOf(b, scores), total = b.sum(powersOf(b, scores, largest), -1);
    results.push_back(b.reshape(b.concat({largest, b.unary(UnaryKind::Log, b.max(total, 1))}, 0),
                                shapeOf(op.getLogSumExp())));
  }
  return results;
}

/// With g [B, H, Q, E] the result's gradient, dP = dropout(g x value^T) and dS are [B, H, Q, K].
Values define(Builder &b, AttentionGradOp op) {
  auto [scores, capped] = attentionScores(b, op);
  Value probabilities = b.create<SoftmaxOp>(scores);
  Value key = repeatHeads(b, op.getKey(), op.getQuery());
  Value value = repeatHeads(b, op.getValue(), op.getQuery());
  Value ofProbabilities = attentionDropout(b, op, b.matmul(op.getGradient(), value, false, true));
  Value ofScores = op.getMeanGradient()
                       ? b.mul(probabilities, b.sub(ofProbabilities, op.getMeanGradient()))
                       : buildSoftmaxGradient(b, probabilities, ofProbabilities);
  Value ofProducts = b.mul(ofScores, op.getScale());
  if (capped)
    ofProducts = b.mul(ofProducts, b.sub(1, b.mul(capped, capped)));
  Values gradients = {
      multiplyBy(b, ofProducts, key),                 // dquery = scale dS x key
      multiplyBy(b, ofProducts, op.getQuery(), true), // dkey = scale dS^T x query
      // dvalue = dropout(P)^T x g
      multiplyBy(b, attentionDropout(b, op, probabilities), op.getGradient(), true)};
  if (op.getBiasGradient())
    gradients.push_back(ofScores);
  return gradients;
}

Values define(Builder &b, RoutedMatmulOp op) {
  Value chosen = b.gather(op.getRhs(), op.getChoices(), 0);
  return {b.reshape(b.matmul(b.unsqueeze(op.getLhs(), 1), chosen, false, op.getTransposeRhs()),
                    shapeOf(op))};
}

Values define(Builder &b, RoutedOuterOp op) {
  Value each = b.matmul(b.unsqueeze(op.getLhs(), 2), b.unsqueeze(op.getRhs(), 1));
  return {b.scatter(ScatterKind::Add, b.splatLike(op, 0), op.getChoices(), each, 0)};
}

Values define(Builder &b, MatrixScanOp op) {
  int64_t count = shapeOf(op)[1];
  Values results;
  for (int64_t done = 0; done < count; ++done) {
    int64_t index = op.getReverse() ? count - 1 - done : done;
    Value factor = b.sliceAxis(op.getFactors(), 1, index, 1);
    Value term = b.sliceAxis(op.getTerms(), 1, index, 1);
    results.push_back(done ? b.add(term, b.matmul(factor, results.back(), op.getReverse())) : term);
  }
  if (op.getReverse())
    std::ranges::reverse(results);
  return {results.empty() ? op.getTerms() : b.concat(results, 1)};
}

Values define(Builder &b, GatedDeltaOp op) { return defineDelta(b, op); }
Values define(Builder &b, GatedDeltaGradOp op) { return defineDelta(b, op); }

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

Value buildQuarterTurn(Builder &b, Value input) {
  int64_t half = shapeOf(input).back() / 2;
  Value second = b.unary(UnaryKind::Neg, b.sliceAxis(input, -1, half, half));
  return b.concat({second, b.sliceAxis(input, -1, 0, half)}, -1);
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
  spellOutRounding(op);
  OpBuilder ops(op);
  Builder b(ops, op->getLoc());
  Values results =
      llvm::TypeSwitch<Operation *, Values>(op)
          .Case<GeluOp, SiluOp, SoftmaxOp, LayerNormOp, RmsNormOp, ArgmaxOp, CrossEntropyOp,
                DropoutOp, RotaryOp, AttentionOp, AttentionGradOp, RoutedMatmulOp, RoutedOuterOp,
                MatrixScanOp, GatedDeltaOp, GatedDeltaGradOp>(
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
