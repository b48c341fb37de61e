#include "ir/Attention.h"
#include "ir/Verify.h"

using namespace mlir;

namespace neb {
namespace {

LogicalResult verifyNorm(Operation *op) {
  Value input = op->getOperand(0);
  if (failed(verifyAxis(op, input, 0)))
    return failure();
  for (auto [name, vector] : llvm::zip(std::array{"scale", "bias"}, op->getOperands().drop_front()))
    if (failed(verifyShape(op, name, vector, shapeOf(input).back())))
      return failure();
  return success();
}

LogicalResult verifyDropout(Operation *op, Value input, Value keys, double rate) {
  if (!(rate >= 0 && rate < 1))
    return op->emitOpError() << "needs a rate from 0 and below 1";
  if (failed(verifyAxis(op, input, 0)))
    return failure();
  return verifyShape(op, "keys", keys, shapeOf(input).front());
}

/// `output` is the result of `attention`, or the gradient of that.
template <typename Op>
LogicalResult verifyAttention(Op op, Value output) {
  for (Value value : {Value(op.getQuery()), Value(op.getKey()), Value(op.getValue())})
    if (rankOf(value) != 4)
      return op.emitOpError() << "needs query, key and value of rank 4";
  for (Value value : op->getOperands().take_front(isa<AttentionOp>(op.getOperation()) ? 3 : 4))
    if (elementTypeOf(value) != elementTypeOf(op.getQuery()))
      return op.emitOpError() << "mixes element types";
  bool isRounded = elementTypeOf(op->getResult(0)) == elementTypeOf(op.getQuery());
  for (Value value :
       {Value(op.getBias()), Value(op.getLogSumExp()), isRounded ? Value() : op->getResult(0)})
    if (value && elementTypeOf(value) != productTypeOf(op.getQuery()))
      return op.emitOpError() << "mixes element types";

  ArrayRef<int64_t> query = shapeOf(op.getQuery());
  int64_t keys = shapeOf(op.getKey())[2], width = shapeOf(op.getValue())[3];
  int64_t heads = query[1], groups = shapeOf(op.getKey())[1];
  if (groups != heads && (groups == 0 || heads % groups != 0))
    return op.emitOpError() << "needs as many heads of queries for each head of keys";
  if (!(op.getCap() >= 0))
    return op.emitOpError() << "needs a cap that is not negative";
  auto has = [&](StringRef what, Value value, ArrayRef<int64_t> shape) {
    return !value || succeeded(verifyShape(op, what, value, shape));
  };
  if (!has("key", op.getKey(), {query[0], groups, keys, query[3]}) ||
      !has("value", op.getValue(), {query[0], groups, keys, width}) ||
      !has("bias", op.getBias(), {query[0], heads, query[2], keys}) ||
      !has("the output", output, {query[0], heads, query[2], width}) ||
      !has("log_sum_exp", op.getLogSumExp(), {2, query[0], heads, query[2]}))
    return failure();
  if (!op.getDropoutKeys())
    return success();
  return verifyDropout(op, op.getQuery(), op.getDropoutKeys(), op.getRate());
}

LogicalResult verifyRanks(Operation *op, ArrayRef<int64_t> ranks) {
  for (auto [index, value, rank] :
       llvm::enumerate(llvm::to_vector(llvm::concat<Value>(ValueRange(op->getOperands()),
                                                           ValueRange(op->getResult(0)))),
                       ranks))
    if (rankOf(value) != rank)
      return op->emitOpError() << "needs rank " << rank << " of its tensor " << index;
  return success();
}

/// `result` is what the op must give, as a product of its first operand's type.
template <typename Op>
LogicalResult verifyRouted(Op op, ArrayRef<int64_t> rhs, ArrayRef<int64_t> result) {
  if (elementTypeOf(op) != productTypeOf(op.getLhs()))
    return op.emitOpError() << "mixes element types";
  return success(succeeded(verifyShape(op, "choices", op.getChoices(), shapeOf(op.getLhs())[0])) &&
                 succeeded(verifyShape(op, "rhs", op.getRhs(), rhs)) &&
                 succeeded(verifyShape(op, "the result", op.getResult(), result)));
}

template <typename Op>
LogicalResult verifyDelta(Op op) {
  if (rankOf(op.getQuery()) != 4 || rankOf(op.getValue()) != 4)
    return op.emitOpError() << "needs query and value of rank 4";
  Shape each = reduceShape(shapeOf(op.getQuery()), 3), value = each;
  value.back() = shapeOf(op.getValue()).back();
  return success(succeeded(verifyShape(op, "key", op.getKey(), shapeOf(op.getQuery()))) &&
                 succeeded(verifyShape(op, "value", op.getValue(), value)) &&
                 succeeded(verifyShape(op, "decay", op.getDecay(), each)) &&
                 succeeded(verifyShape(op, "strength", op.getStrength(), each)));
}

} // namespace

LogicalResult SoftmaxOp::verify() { return verifyAxis(*this, getInput(), 0); }

LogicalResult LayerNormOp::verify() { return verifyNorm(*this); }

LogicalResult RmsNormOp::verify() { return verifyNorm(*this); }

LogicalResult ArgmaxOp::verify() {
  if (failed(verifyAxis(*this, getInput(), getAxis())))
    return failure();
  return verifyShape(*this, "the result", getResult(), reduceShape(shapeOf(getInput()), getAxis()));
}

LogicalResult CrossEntropyOp::verify() {
  if (failed(verifyAxis(*this, getLogits(), 0)))
    return failure();
  return verifyShape(*this, "labels", getLabels(), shapeOf(getLogits()).drop_back());
}

LogicalResult DropoutOp::verify() { return verifyDropout(*this, getInput(), getKeys(), getRate()); }

LogicalResult RotaryOp::verify() {
  if (rankOf(getInput()) == 0 || shapeOf(getInput()).back() % 2 != 0)
    return emitOpError() << "needs a last axis of even size";
  return success();
}

LogicalResult AttentionOp::verify() { return verifyAttention(*this, getResult()); }

LogicalResult AttentionGradOp::verify() {
  if (failed(verifyAttention(*this, getGradient())))
    return failure();
  if (static_cast<bool>(getLogSumExp()) != static_cast<bool>(getMeanGradient()) + !!getOutput())
    return emitOpError() << "needs log_sum_exp with one of mean_gradient and output, or none";
  if (getOutput() && getOutput().getType() != getGradient().getType())
    return emitOpError() << "needs an output of its gradient's type";
  if (getMeanGradient() && failed(verifyShape(*this, "mean_gradient", getMeanGradient(),
                                              reduceShape(shapeOf(getQuery()), 3))))
    return failure();
  for (auto [gradient, operand] :
       llvm::zip(getResults(), std::array<Value, 4>{getQuery(), getKey(), getValue(), getBias()}))
    if (!operand ||
        gradient.getType() != (getOutput() && operand != getBias()
                                   ? typeOf(operand).clone(elementTypeOf(getQueryGradient()))
                                   : forEachHead(operand, getQuery())))
      return emitOpError() << "result " << gradient.getResultNumber()
                           << " lacks an operand of its type";
  return success();
}

LogicalResult RoutedMatmulOp::verify() {
  if (failed(verifyRanks(*this, {2, 3, 1, 2})))
    return failure();
  Shape rhs = {shapeOf(getRhs())[0], shapeOf(getLhs())[1], shapeOf(*this)[1]};
  if (getTransposeRhs())
    std::swap(rhs[1], rhs[2]);
  return verifyRouted(*this, rhs, {shapeOf(getLhs())[0], shapeOf(*this)[1]});
}

LogicalResult RoutedOuterOp::verify() {
  if (failed(verifyRanks(*this, {2, 2, 1, 3})))
    return failure();
  ArrayRef<int64_t> lhs = shapeOf(getLhs()), result = shapeOf(*this);
  return verifyRouted(*this, {lhs[0], result[2]}, {result[0], lhs[1], result[2]});
}

LogicalResult MatrixScanOp::verify() {
  if (failed(verifyRanks(*this, {4, 4, 4})))
    return failure();
  ArrayRef<int64_t> terms = shapeOf(getTerms());
  return verifyShape(*this, "factors", getFactors(), {terms[0], terms[1], terms[2], terms[2]});
}

LogicalResult GatedDeltaOp::verify() { return verifyDelta(*this); }

LogicalResult GatedDeltaGradOp::verify() {
  if (getGradient().getType() != getValue().getType() ||
      !llvm::equal(getResultTypes(), getOperands().drop_front().getTypes()))
    return emitOpError() << "needs gradients of their tensors' types";
  return verifyDelta(*this);
}

} // namespace neb
