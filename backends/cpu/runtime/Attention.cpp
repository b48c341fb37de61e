// Attention over tiles of queries. A thread holds the scores of one tile against all keys, so
// memory grows linearly with the sequence, and each row's softmax still sees the row whole.
//
// A tile has Q [rows, D], K [keys, D], V [keys, E] and the result O [rows, E]. Its scores S, their
// softmax P, and W = dropout(P) are [rows, keys]. dX is the gradient of X, and has its shape.
#include "backends/cpu/runtime/Steps.h"

#include <algorithm>

namespace neb::cpu {
namespace {

/// Some consecutive queries of one head.
class Tile {
public:
  Tile(const Frame &frame, const format::Attention &op, int thread, int64_t head, int64_t index)
      : frame(frame), op(op), thread(thread), head(head), first(index * kQueriesPerTile),
        rows(std::min(kQueriesPerTile, op.queries() - first)),
        keys(op.skip_later_keys() && !isLast() ? std::min(first + rows, op.keys()) : op.keys()) {}

  bool forward() const {
    if (!computeScores())
      return false;
    callKernel(); // S becomes W = dropout(softmax(S + bias)).
    Matrix weights = buffer(kScores), result = output(op.result()).from(first, 0);
    return gemm({rows, op.value_width(), keys, weights, input(op.value()), result}); // O = W V
  }

  /// The last tile must come first: it spans every key, and starts their gradients afresh.
  bool backward() const {
    Factor query = input(op.query()).from(first, 0), key = input(op.key());
    Factor value = input(op.value()), dResult = input(op.result_gradient()).from(first, 0);
    Matrix dQuery = output(op.query_gradient()).from(first, 0), dKey = output(op.key_gradient());
    Matrix dValue = output(op.value_gradient()), dWeights = buffer(kGradients);
    int64_t d = op.key_width(), e = op.value_width();
    // dW = dO V^T
    if (!computeScores() || !gemm({rows, keys, e, dResult, value.transposed(), dWeights}))
      return false;
    callKernel(); // S becomes W, and dW becomes dS = P (dP - rowsum(P dP)), with dP = dropout(dW).
    Matrix weights = buffer(kScores), dScores = buffer(kGradients);
    bool adds = !isLast();
    // dV += W^T dO;  dK += scale dS^T Q;  dQ = scale dS K
    return gemm({keys, e, rows, weights.transposed(), dResult, dValue, 1, adds}) &&
           gemm({keys, d, rows, dScores.transposed(), query, dKey, op.scale(), adds}) &&
           gemm({rows, d, keys, dScores, key, dQuery, op.scale()});
  }

private:
  /// The parts of a thread's memory. The first two are the task buffers of `buildScoreKernel`.
  static constexpr int64_t kScores = 0, kGradients = 1, kKernelScratch = 2;

  bool isLast() const { return first + rows == op.queries(); }
  bool gemm(const Product &product) const { return (*frame.threads[thread].gemm)(product); }
  Factor input(const format::Matrices &all) const { return frame.factor(all, op.batch(), head); }
  Matrix output(const format::Matrices &all) const { return frame.matrix(all, op.batch(), head); }
  std::byte *memory(int64_t index) const {
    return frame.threads[thread].bytes + index * tileBytes(op);
  }
  Matrix buffer(int64_t index) const {
    return {reinterpret_cast<float *>(memory(index)), op.keys(), 1};
  }

  /// S = scale Q K^T
  bool computeScores() const {
    return gemm({rows, keys, op.key_width(), input(op.query()).from(first, 0),
                 input(op.key()).transposed(), buffer(kScores), op.scale()});
  }

  /// The kernel numbers its rows across all heads, as if the whole score tensor existed.
  void callKernel() const {
    int64_t row = head * op.queries() + first;
    frame.call(op.kernel(), thread, row, row + rows, keys, memory(kKernelScratch),
               [&](int64_t index) { return buffer(index).from(-row, 0).data; });
  }

  const Frame &frame;
  const format::Attention &op;
  int thread;
  int64_t head;
  int64_t first;
  int64_t rows;
  int64_t keys;
};

} // namespace

Status runAttention(const Frame &frame, const format::Attention &op) {
  int64_t heads = product(op.batch()), tiles = divideUp(op.queries(), kQueriesPerTile);
  if (!op.has_result_gradient())
    return forEachProduct(frame.pool, heads * tiles, [&](int64_t task, int thread) {
      return Tile(frame, op, thread, task / tiles, task % tiles).forward();
    });
  // A head's tiles all add to the gradients of its keys and values, so one task takes them all.
  return forEachProduct(frame.pool, heads, [&](int64_t head, int thread) {
    for (int64_t index = tiles - 1; index >= 0; --index)
      if (!Tile(frame, op, thread, head, index).backward())
        return false;
    return true;
  });
}

} // namespace neb::cpu
