// What attention does between its matrix products: soft cap, bias, masks, softmax and dropout. It
// is one kernel over rows of scores, which a backend runs on a tile at a time.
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
  int64_t window;
  double cap;

  static AttentionOptions of(mlir::Operation *op);
  size_t matrixInputs() const { return isGradient ? 4 : 3; }
  /// Where a call has these among its inputs. The first two are a gradient's.
  static constexpr size_t kLogSumExpInput = 4, kMeanGradientInput = 5;
  size_t biasInput() const { return isGradient ? 6 : 3; }
};

/// Which keys a row of scores stands for: `count` of them, from `before` keys ahead of the first
/// query of its tile, or from the very first.
struct KeySpan {
  int64_t count;
  int64_t queriesPerTile;
  std::optional<int64_t> before;
};

/// The dropout key of each row of scores, from that of each row of the batch.
Tensor deriveRowKeys(Graph &graph, const Tensor &batchKeys, const AttentionOptions &options);

/// Task buffer 0 holds scaled scores, and receives the probabilities after dropout. For a
/// gradient, task buffer 1 holds the gradient of those, and receives that of the scores. The kernel
/// addresses both as dense tensors with a row for each query, and a column for each key of `span`.
Kernel buildScoreKernel(const Graph &stage, const Call &call, KeySpan span);

} // namespace neb::fusion
