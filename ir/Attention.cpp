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
                                   Value(), op.getScale(), op.getCausal(), op.getRate(),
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

} // namespace neb
