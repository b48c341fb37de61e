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

} // namespace neb
