// Attention over tiles of queries. A thread holds the scores of one tile against the keys that it
// sees, so memory grows linearly with the sequence, and each row's softmax sees the row whole.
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
        firstKey(op.window() > 0 ? std::max<int64_t>(first - reachOf(op), 0) : 0),
        keys(endOfKeys() - firstKey) {}

  bool forward() const {
    if (!computeScores())
      return false;
    callKernel(); // S becomes W = dropout(softmax(S + bias)).
    Matrix weights = buffer(kScores), result = output(op.result()).from(first, 0);
    return gemm({rows, op.value_width(), keys, weights, shared(op.value()), result}); // O = W V
  }

  /// It adds to the gradients of the keys and values.
  bool backward() const {
    Factor query = input(op.query()).from(first, 0), key = shared(op.key());
    Factor value = shared(op.value()), dResult = input(op.result_gradient()).from(first, 0);
    Matrix dQuery = output(op.query_gradient()).from(first, 0), dWeights = buffer(kGradients);
    Matrix dKey = output(op.key_gradient()).from(firstKey, 0);
    Matrix dValue = output(op.value_gradient()).from(firstKey, 0);
    int64_t d = op.key_width(), e = op.value_width();
    // dW = dO V^T
    if (!computeScores() || !gemm({rows, keys, e, dResult, value.transposed(), dWeights}))
      return false;
    callKernel(); // S becomes W, and dW becomes dS = P (dP - rowsum(P dP)), with dP = dropout(dW).
    Matrix weights = buffer(kScores), dScores = buffer(kGradients);
    // dV += W^T dO;  dK += scale dS^T Q;  dQ = scale dS K
    return gemm({keys, e, rows, weights.transposed(), dResult, dValue, 1, /*adds=*/true}) &&
           gemm({keys, d, rows, dScores.transposed(), query, dKey, op.scale(), /*adds=*/true}) &&
           gemm({rows, d, keys, dScores, key, dQuery, op.scale()});
  }

private:
  /// The parts of a thread's memory. The first two are the task buffers of `buildScoreKernel`.
  static constexpr int64_t kScores = 0, kGradients = 1, kKernelScratch = 2;

  int64_t endOfKeys() const {
    if (!op.skip_later_keys() && op.window() == 0)
      return op.keys();
    int64_t end = roundUp(first + rows, kWidestVector) + (op.skip_later_keys() ? 0 : reachOf(op));
    return std::min(end, op.keys());
  }

  /// The keys or values that it sees.
  Factor shared(const format::Matrices &all) const {
    int64_t heads = op.batch(1), own = head % heads / std::max<int64_t>(op.sharers(), 1);
    return frame.factor(all, op.batch(), head / heads * heads + own).from(firstKey, 0);
  }

  bool gemm(const Product &product) const { return (*frame.threads[thread].gemm)(product); }
  Factor input(const format::Matrices &all) const { return frame.factor(all, op.batch(), head); }
  Matrix output(const format::Matrices &all) const { return frame.matrix(all, op.batch(), head); }
  std::byte *memory(int64_t index) const {
    return frame.threads[thread].bytes + index * tileBytes(op);
  }
  Matrix buffer(int64_t index) const {
    return {reinterpret_cast<float *>(memory(index)), keysPerTile(op), 1};
  }

  /// S = scale Q K^T
  bool computeScores() const {
    return gemm({rows, keys, op.key_width(), input(op.query()).from(first, 0),
                 shared(op.key()).transposed(), buffer(kScores), op.scale()});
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
  int64_t firstKey;
  int64_t keys;
};

void clear(Matrix matrix, int64_t rows, int64_t columns) {
  if (matrix.columnStride != 1 && columns > 1) {
    matrix = matrix.transposed();
    std::swap(rows, columns);
  }
  for (int64_t row = 0; row < rows; ++row)
    std::fill_n(matrix.from(row, 0).data, columns, 0.0F);
}

} // namespace

Status runAttention(const Frame &frame, const format::Attention &op) {
  int64_t heads = product(op.batch()), tiles = divideUp(op.queries(), kQueriesPerTile);
  if (!op.has_result_gradient())
    return forEachProduct(frame.pool, heads * tiles, [&](int64_t task, int thread) {
      return Tile(frame, op, thread, task / tiles, task % tiles).forward();
    });
  // A head's tiles all add to the gradients of its keys and values, so one task takes them all.
  return forEachProduct(frame.pool, heads, [&](int64_t head, int thread) {
    clear(frame.matrix(op.key_gradient(), op.batch(), head), op.keys(), op.key_width());
    clear(frame.matrix(op.value_gradient(), op.batch(), head), op.keys(), op.value_width());
    for (int64_t index = tiles - 1; index >= 0; --index)
      if (!Tile(frame, op, thread, head, index).backward())
        return false;
    return true;
  });
}

} // namespace neb::cpu
