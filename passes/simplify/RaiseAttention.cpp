// Raises `dropout(softmax(scores)) x value`, where the scores come from one product of queries and
// keys through any sequence of scales, added terms and masked fills. Such scores are
// `scale * product + bias`, and the bias is what the same sequence makes of a product of zero. A
// `tanh` after nothing but scales is a soft cap.
//
//   %s = matmul %q, %k {transpose_rhs}
//   %p = softmax (%s / 8 + %mask)        =>   %y = attention %q, %k, %v bias %mask {scale = 0.125}
//   %y = matmul %p, %v
#include "passes/simplify/Rules.h"

#include <cmath>

using namespace mlir;

namespace neb::simplify {
namespace {

/// Bounds the search, which tries both operands of each sum.
constexpr size_t kLongestPath = 14;

/// Whether `op` only regroups the axes before the matrices, as from `[B * H]` to `[B, H]`.
bool keepsMatrices(ReshapeOp op) {
  return rankOf(op) >= 3 && rankOf(op.getInput()) >= 3 &&
         shapeOf(op).take_back(2) == shapeOf(op.getInput()).take_back(2);
}

Value skipRegrouping(Value value) {
  auto reshape = value.getDefiningOp<ReshapeOp>();
  return reshape && keepsMatrices(reshape) && value.hasOneUse() ? reshape.getInput() : value;
}

/// A product of activations, with a matrix on each side for every leading index.
bool isBatched(MatmulOp op) { return rankOf(op.getRhs()) >= 3 && !op.getTransposeLhs(); }

bool isBlocking(Value value) {
  std::optional<double> number = matchSplat(value);
  return number && *number <= kBlockedScore;
}

/// What `use`'s op multiplies it by, if the op may lie between the product and the softmax.
std::optional<double> findStepFactor(OpOperand &use) {
  Operation *op = use.getOwner();
  unsigned index = use.getOperandNumber();
  if (auto reshape = dyn_cast<ReshapeOp>(op); reshape && keepsMatrices(reshape))
    return 1;
  if (matchUnary(op->getResult(0), UnaryKind::Tanh))
    return 1;
  if (isa<SelectOp>(op) && index > 0 && isBlocking(op->getOperand(3 - index)))
    return 1;
  auto binary = dyn_cast<BinaryOp>(op);
  if (!binary)
    return std::nullopt;
  if (binary.getKind() == BinaryKind::Add || (binary.getKind() == BinaryKind::Sub && index == 0))
    return 1;
  // Some models lift the sum of two masks from minus infinity to the lowest float.
  std::optional<double> number = matchSplat(op->getOperand(1 - index));
  if (binary.getKind() == BinaryKind::Max && number && *number < -1e38)
    return 1;
  if (!number || !std::isnormal(*number) || *number < 0)
    return std::nullopt;
  if (binary.getKind() == BinaryKind::Mul)
    return number;
  if (binary.getKind() == BinaryKind::Div && index == 0)
    return 1 / *number;
  return std::nullopt;
}

/// Finds the product behind `scores`, and adds the uses that lead there to `path`.
MatmulOp findProduct(Value scores, SmallVector<OpOperand *> &path) {
  Operation *op = scores.getDefiningOp();
  if (!scores.hasOneUse() || path.size() > kLongestPath)
    return nullptr;
  if (auto matmul = dyn_cast<MatmulOp>(op))
    return isBatched(matmul) ? matmul : nullptr;
  for (OpOperand &use : op->getOpOperands()) {
    if (!findStepFactor(use))
      continue;
    path.push_back(&use);
    if (MatmulOp product = findProduct(use.get(), path))
      return product;
    path.pop_back();
  }
  return nullptr;
}

struct Scaling {
  double scale = 1, cap = 0;
};

/// With `before` and `after` the factors on either side of a `tanh`, the cap is `after`.
std::optional<Scaling> findScaling(ArrayRef<OpOperand *> path) {
  Scaling scaling;
  for (OpOperand *use : path) {
    Value step = use->getOwner()->getResult(0);
    bool onlyScales = step.getDefiningOp<ReshapeOp>() || matchBinary(step, BinaryKind::Mul) ||
                      matchBinary(step, BinaryKind::Div);
    if (scaling.cap > 0 && !onlyScales)
      return std::nullopt;
    if (matchUnary(step, UnaryKind::Tanh))
      scaling.cap = scaling.scale;
    scaling.scale *= *findStepFactor(*use);
  }
  return scaling;
}

Value buildBias(Builder &b, MatmulOp product, ArrayRef<OpOperand *> path) {
  Value bias = b.splatLike(product, 0);
  for (OpOperand *use : llvm::reverse(path)) {
    Operation *step = use->getOwner();
    SmallVector<Value> operands = step->getOperands();
    operands[use->getOperandNumber()] = bias;
    bias = cloneWith(b, step, operands, shapeOf(step->getResult(0)));
  }
  return bias;
}

/// `value` without a constant factor, which goes into `scale`.
Value takeScale(Value value, double &scale) {
  Product product(value);
  if (product.factors.size() != 1 || !std::isnormal(product.coefficient))
    return value;
  scale *= product.coefficient;
  return product.factors.front();
}

/// The leading axes as `[B, H]`, where dropout has a key for each index of `B`.
std::optional<Shape> chooseHeads(MatmulOp op, DropoutOp dropout) {
  ArrayRef<int64_t> leading = shapeOf(op).drop_back(2);
  int64_t count = ShapedType::getNumElements(leading);
  int64_t rows = dropout ? sizeOf(dropout.getKeys()) : leading.front();
  if (rows == 0 || count % rows != 0)
    return std::nullopt;
  return Shape{rows, count / rows};
}

/// A sink is one more score in the softmax, whose probability is then dropped.
struct Softmax {
  SoftmaxOp op;
  Value scores, sinks;
};

Softmax matchSoftmax(Value probabilities) {
  if (!probabilities.hasOneUse())
    return {};
  if (auto plain = probabilities.getDefiningOp<SoftmaxOp>())
    return {plain, plain.getInput()};
  auto slice = probabilities.getDefiningOp<SliceOp>();
  auto softmax = slice ? slice.getInput().getDefiningOp<SoftmaxOp>() : SoftmaxOp();
  auto joined = softmax ? softmax.getInput().getDefiningOp<ConcatOp>() : ConcatOp();
  if (!joined || !softmax->hasOneUse() || !joined->hasOneUse() || joined.getInputs().size() != 2)
    return {};
  Value scores = joined.getInputs()[0], sinks = joined.getInputs()[1];
  bool fits = joined.getAxis() == rankOf(scores) - 1 && shapeOf(sinks).back() == 1 &&
              shapeOf(slice) == shapeOf(scores) && slice.getStarts().back() == 0 &&
              slice.getSteps().back() == 1;
  return fits ? Softmax{softmax, scores, sinks} : Softmax();
}

/// The keys together keep the share `sigmoid(log_sum_exp - sink)`.
Value buildWithSinks(Builder &b, AttentionOp attention, Value sinks) {
  auto term = [&](int64_t index) {
    return b.reshape(b.sliceAxis(attention.getLogSumExp(), 0, index, 1), shapeOf(sinks));
  };
  Value lead = b.add(b.sub(term(0), sinks), term(1));
  return b.mul(attention.getResult(), b.unary(UnaryKind::Sigmoid, lead));
}

Value raiseAttention(MatmulOp op, Builder &b) {
  if (!isBatched(op))
    return nullptr;
  Value probabilities = skipRegrouping(op.getLhs());
  auto dropout = probabilities.getDefiningOp<DropoutOp>();
  if (dropout && probabilities.hasOneUse())
    probabilities = skipRegrouping(dropout.getInput());
  auto [softmax, scores, sinks] = matchSoftmax(probabilities);
  if (!softmax)
    return nullptr;
  SmallVector<OpOperand *> path;
  MatmulOp product = findProduct(scores, path);
  std::optional<Shape> heads = chooseHeads(op, dropout);
  std::optional<Scaling> scaling = findScaling(path);
  if (!product || !heads || !scaling)
    return nullptr;

  b.loc = softmax.getLoc();
  auto byHead = [&](Value matrices, bool transpose = false) {
    if (transpose)
      matrices = b.transpose(matrices, swapLastTwo(rankOf(matrices)));
    Shape shape = *heads;
    llvm::append_range(shape, shapeOf(matrices).take_back(2));
    return b.reshape(matrices, shape);
  };
  auto [scale, cap] = *scaling;
  Value query = byHead(takeScale(product.getLhs(), scale));
  Value key = byHead(takeScale(product.getRhs(), scale), !product.getTransposeRhs());
  Value value = byHead(op.getRhs(), op.getTransposeRhs());
  Value bias = byHead(buildBias(b, product, path));
  Shape shape(shapeOf(query));
  shape.back() = shapeOf(value).back();
  Type terms = sinks ? typeOf(query).clone({2, shape[0], shape[1], shape[2]}) : Type();
  auto attention = b.create<AttentionOp>(typeOf(query).clone(shape), terms, query, key, value, bias,
                                         dropout ? dropout.getKeys() : Value(), scale,
                                         /*causal=*/false, dropout ? dropout.getRate() : 0,
                                         dropout ? dropout.getStream() : 0, /*window=*/0, cap);
  return b.reshape(sinks ? buildWithSinks(b, attention, byHead(sinks)) : attention.getResult(),
                   shapeOf(op));
}

/// What `heads` repeats each head of, as `[B, G, 1, K, D]` or `[B, 1, K, D]`, or null.
Value matchRepeatedHeads(Value heads) {
  ArrayRef<int64_t> to = shapeOf(heads);
  auto reshape = heads.getDefiningOp<ReshapeOp>();
  auto broadcast = (reshape ? reshape.getInput() : heads).getDefiningOp<BroadcastOp>();
  if (!broadcast || rankOf(broadcast) != (reshape ? 5 : 4))
    return nullptr;
  Shape from(shapeOf(broadcast));
  from.end()[-3] = 1;
  bool fits = shapeOf(broadcast.getInput()).equals(from) && from[0] == to[0] &&
              ArrayRef(from).take_back(2) == to.take_back(2);
  return fits ? broadcast.getInput() : nullptr;
}

} // namespace

void addAttentionRules(RuleSet &rules) { rules.add(raiseAttention); }

bool shareHeads(GraphOp graph) {
  bool found = false;
  for (AttentionOp op : graph.getOps<AttentionOp>()) {
    Value key = matchRepeatedHeads(op.getKey()), value = matchRepeatedHeads(op.getValue());
    if (!key || !value || shapeOf(key)[1] != shapeOf(value)[1] ||
        shapeOf(key)[1] == shapeOf(op.getKey())[1])
      continue;
    OpBuilder ops(op);
    auto byHead = [&](Value shared) {
      ArrayRef<int64_t> shape = shapeOf(shared);
      return Builder(ops, op.getLoc())
          .reshape(shared, {shape[0], shape[1], shape.end()[-2], shape.back()});
    };
    op.getKeyMutable().assign(byHead(key));
    op.getValueMutable().assign(byHead(value));
    found = true;
  }
  return found;
}

} // namespace neb::simplify
