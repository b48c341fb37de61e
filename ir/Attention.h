// What the users of `attention` and `attention_grad` share.
#pragma once

#include "ir/Builder.h"

namespace neb {

/// The type of the gradient of one of attention's operands, which has a head for each of `query`.
mlir::RankedTensorType forEachHead(mlir::Value operand, mlir::Value query);

/// A gradient op for `op`, without the operands that `shareSoftmax` gives it.
AttentionGradOp buildAttentionGradient(Builder &b, AttentionOp op, mlir::Value gradient,
                                       bool withBias);

/// The attention that `op` is the gradient of, computed again with its `log_sum_exp`.
AttentionOp buildAttention(Builder &b, AttentionGradOp op);

/// Gives `op` what `attention`, which has a `log_sum_exp`, found. `b` stands before `op`.
void shareSoftmax(Builder &b, AttentionOp attention, AttentionGradOp op);

/// Sums a gradient with a head for each head of queries over those that share each of `shared`.
mlir::Value sumOverSharers(Builder &b, mlir::Value gradient, mlir::Value shared);

/// Rewrites an op of either kind that rounds its results, or takes an `output`, into one that does
/// neither, with the ops that then must stand round it. It leaves any other op alone.
void spellOutRounding(mlir::Operation *op);

/// The lowest bias of an op that rounds its results.
constexpr double kLowestRoundedBias = -1e4;

/// Whether vendors' libraries have the form of `op`, of either kind: without dropout, which they
/// would draw in their own way, and with no bias but one that all queries share.
template <typename Op>
bool hasCommonForm(Op op) {
  auto spread = op.getBias() ? op.getBias().template getDefiningOp<BroadcastOp>() : BroadcastOp();
  return !op.getDropoutKeys() && sizeOf(op.getQuery()) > 0 && sizeOf(op.getValue()) > 0 &&
         (!op.getBias() || (spread && shapeOf(spread.getInput())[2] == 1));
}

} // namespace neb
