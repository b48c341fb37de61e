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
  for (Value value : {Value(op.getBias()), Value(op->getResult(0))})
    if (value && elementTypeOf(value) != productTypeOf(op.getQuery()))
      return op.emitOpError() << "mixes element types";

  ArrayRef<int64_t> query = shapeOf(op.getQuery());
  int64_t keys = shapeOf(op.getKey())[2], width = shapeOf(op.getValue())[3];
  auto matrices = [&](StringRef what, Value value, int64_t rows, int64_t columns) {
    return !value || succeeded(verifyShape(op, what, value, {query[0], query[1], rows, columns}));
  };
  if (!matrices("key", op.getKey(), keys, query[3]) ||
      !matrices("value", op.getValue(), keys, width) ||
      !matrices("bias", op.getBias(), query[2], keys) ||
      !matrices("the output", output, query[2], width))
    return failure();
  if (!op.getDropoutKeys())
    return success();
  return verifyDropout(op, op.getQuery(), op.getDropoutKeys(), op.getRate());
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

LogicalResult AttentionOp::verify() { return verifyAttention(*this, getResult()); }

LogicalResult AttentionGradOp::verify() {
  if (failed(verifyAttention(*this, getGradient())))
    return failure();
  for (auto [gradient, operand] :
       llvm::zip(getResults(), std::array<Value, 4>{getQuery(), getKey(), getValue(), getBias()}))
    if (!operand || gradient.getType() != typeOf(operand).clone(productTypeOf(operand)))
      return emitOpError() << "result " << gradient.getResultNumber()
                           << " lacks an operand of its type";
  return success();
}

} // namespace neb
