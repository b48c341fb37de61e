// Attention over tiles of queries. A thread holds the scores of one tile against all keys, so
// memory grows linearly with the sequence, and each row's softmax still sees the row whole.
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
    callKernel();
    return gemm({rows, op.value_width(), keys, buffer(0), input(op.value()),
                 output(op.result()).from(first, 0)});
  }

  /// The last tile must come first: it spans every key, and starts their gradients afresh.
  bool backward() const {
    Factor gradient = input(op.result_gradient()).from(first, 0);
    if (!computeScores() ||
        !gemm({rows, keys, op.value_width(), gradient, input(op.value()).transposed(), buffer(1)}))
      return false;
    callKernel();
    Matrix probabilities = buffer(0), scoreGradient = buffer(1);
    return gemm({keys, op.value_width(), rows, probabilities.transposed(), gradient,
                 output(op.value_gradient()), 1, !isLast()}) &&
           gemm({keys, op.key_width(), rows, scoreGradient.transposed(),
                 input(op.query()).from(first, 0), output(op.key_gradient()), op.scale(),
                 !isLast()}) &&
           gemm({rows, op.key_width(), keys, scoreGradient, input(op.key()),
                 output(op.query_gradient()).from(first, 0), op.scale()});
  }

private:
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

  bool computeScores() const {
    return gemm({rows, keys, op.key_width(), input(op.query()).from(first, 0),
                 input(op.key()).transposed(), buffer(0), op.scale()});
  }

  /// The kernel numbers its rows across all heads, as if the whole score tensor existed.
  void callKernel() const {
    int64_t row = head * op.queries() + first;
    frame.call(op.kernel(), thread, row, row + rows, keys, memory(2),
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
