#include "ir/Attention.h"

#include "ir/Verify.h"

using namespace mlir;

namespace neb {

RankedTensorType forEachHead(Value operand, Value query) {
  Shape shape(shapeOf(operand));
  shape[1] = shapeOf(query)[1];
  return RankedTensorType::get(shape, productTypeOf(operand));
}

AttentionGradOp buildAttentionGradient(Builder &b, AttentionOp op, Value gradient, bool withBias) {
  Value query = op.getQuery(), key = op.getKey(), value = op.getValue(), bias = op.getBias();
  return b.create<AttentionGradOp>(forEachHead(query, query), forEachHead(key, query),
                                   forEachHead(value, query), withBias ? bias.getType() : Type(),
                                   gradient, query, key, value, bias, op.getDropoutKeys(), Value(),
                                   Value(), Value(), op.getScale(), op.getCausal(), op.getRate(),
                                   op.getStream(), op.getWindow(), op.getCap());
}

AttentionOp buildAttention(Builder &b, AttentionGradOp op) {
  RankedTensorType result = forEachHead(op.getGradient(), op.getQuery());
  ArrayRef<int64_t> shape = result.getShape();
  return b.create<AttentionOp>(result, result.clone({2, shape[0], shape[1], shape[2]}),
                               op.getQuery(), op.getKey(), op.getValue(), op.getBias(),
                               op.getDropoutKeys(), op.getScale(), op.getCausal(), op.getRate(),
                               op.getStream(), op.getWindow(), op.getCap());
}

void shareSoftmax(Builder &b, AttentionOp attention, AttentionGradOp op) {
  // The result is kept in the order in which the model goes on with it, and not a second time.
  Value result = attention.getResult();
  Shape order = {0, 1, 2, 3};
  for (Operation *user : result.getUsers())
    if (auto transpose = dyn_cast<TransposeOp>(user);
        transpose && transpose.getPermutation().back() == 3 && user->isBeforeInBlock(op)) {
      order.assign(transpose.getPermutation().begin(), transpose.getPermutation().end());
      result = transpose;
    }
  Value gradient = b.convert(b.transpose(op.getGradient(), order), elementTypeOf(result));
  Value mean = b.transpose(b.sum(b.mul(gradient, result), -1), inversePermutation(order));
  op.getLogSumExpMutable().assign(attention.getLogSumExp());
  op.getMeanGradientMutable().assign(mean);
}

/// It sums with the positions outermost, as the projection that made `shared` has them.
Value sumOverSharers(Builder &b, Value gradient, Value shared) {
  ArrayRef<int64_t> to = shapeOf(shared);
  int64_t heads = shapeOf(gradient)[1];
  if (heads == to[1])
    return gradient;
  Shape swap = {0, 2, 1, 3};
  Value split = b.reshape(b.transpose(gradient, swap), {to[0], to[2], to[1], heads / to[1], to[3]});
  return b.transpose(b.reshape(b.sum(split, 3), {to[0], to[2], to[1], to[3]}), swap);
}

void spellOutRounding(Operation *op) {
  auto gradient = dyn_cast<AttentionGradOp>(op);
  if (gradient ? !gradient.getOutput() : !isa<AttentionOp>(op))
    return;
  OpBuilder ops(op);
  Builder b(ops, op->getLoc());
  Value query = op->getOperand(gradient ? 1 : 0);
  if (gradient) {
    auto wide = [&](Value value) { return b.convert(value, productTypeOf(query)); };
    gradient.getMeanGradientMutable().assign(
        b.sum(b.mul(wide(gradient.getGradient()), wide(gradient.getOutput())), -1));
    gradient.getOutputMutable().clear();
  }
  ops.setInsertionPointAfter(op);
  for (OpResult result : op->getResults().take_front(gradient ? 3 : 1)) {
    auto uses = llvm::to_vector(llvm::make_pointer_range(result.getUses()));
    Type element = elementTypeOf(result);
    result.setType(forEachHead(result, query));
    Value summed =
        gradient ? sumOverSharers(b, result, op->getOperand(1 + result.getResultNumber())) : result;
    Value same = b.convert(summed, element);
    for (OpOperand *use : uses)
      use->set(same);
  }
}

} // namespace neb
