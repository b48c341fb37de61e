// Raises `dropout(softmax(scores)) x value`, where the scores come from one product of queries and
// keys through any sequence of scales, added terms and masked fills. Such scores are
// `scale * product + bias`, and the bias is what the same sequence makes of a product of zero.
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
constexpr size_t kLongestPath = 10;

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

Value raiseAttention(MatmulOp op, Builder &b) {
  if (!isBatched(op))
    return nullptr;
  Value probabilities = skipRegrouping(op.getLhs());
  auto dropout = probabilities.getDefiningOp<DropoutOp>();
  if (dropout && probabilities.hasOneUse())
    probabilities = skipRegrouping(dropout.getInput());
  auto softmax = probabilities.getDefiningOp<SoftmaxOp>();
  if (!softmax || !probabilities.hasOneUse())
    return nullptr;
  SmallVector<OpOperand *> path;
  MatmulOp product = findProduct(softmax.getInput(), path);
  std::optional<Shape> heads = chooseHeads(op, dropout);
  if (!product || !heads)
    return nullptr;

  b.loc = softmax.getLoc();
  auto byHead = [&](Value matrices, bool transpose = false) {
    if (transpose)
      matrices = b.transpose(matrices, swapLastTwo(rankOf(matrices)));
    Shape shape = *heads;
    llvm::append_range(shape, shapeOf(matrices).take_back(2));
    return b.reshape(matrices, shape);
  };
  double scale = 1;
  for (OpOperand *use : path)
    scale *= *findStepFactor(*use);
  Value query = byHead(takeScale(product.getLhs(), scale));
  Value key = byHead(takeScale(product.getRhs(), scale), !product.getTransposeRhs());
  Value value = byHead(op.getRhs(), op.getTransposeRhs());
  Value bias = byHead(buildBias(b, product, path));
  Shape shape(shapeOf(query));
  shape.back() = shapeOf(value).back();
  Value result = b.create<AttentionOp>(
      typeOf(query).clone(shape), query, key, value, bias, dropout ? dropout.getKeys() : Value(),
      scale, /*causal=*/false, dropout ? dropout.getRate() : 0, dropout ? dropout.getStream() : 0);
  return b.reshape(result, shapeOf(op));
}

} // namespace

void addAttentionRules(RuleSet &rules) { rules.add(raiseAttention); }

} // namespace neb::simplify
