// What attention does between its matrix products: bias, causal mask, softmax and dropout. It is
// one kernel over rows of scores, which a backend runs on a tile at a time.
#pragma once

#include "backends/fusion/Kernel.h"

namespace neb::fusion {

/// What `attention` and `attention_grad` have in common.
struct AttentionOptions {
  bool isGradient;
  Shape scoreShape; ///< [batch, heads, queries, keys]
  mlir::Value bias;
  mlir::Value dropoutKeys;
  double scale;
  bool causal;
  double rate;
  int64_t stream;

  static AttentionOptions of(mlir::Operation *op);
  size_t matrixInputs() const { return isGradient ? 4 : 3; }
};

/// The dropout key of each row of scores, from that of each row of the batch.
Tensor deriveRowKeys(Graph &graph, const Tensor &batchKeys, const AttentionOptions &options);

/// Task buffer 0 holds scaled scores, and receives the probabilities after dropout. For a
/// gradient, task buffer 1 holds the gradient of those, and receives that of the scores. The kernel
/// addresses both as dense tensors of `scoreShape`.
Kernel buildScoreKernel(const Graph &stage, const Call &call);

} // namespace neb::fusion
