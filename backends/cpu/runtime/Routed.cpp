// The products of a mixture of experts. The rows are sorted by their choices, and each expert's are
// brought together in a thread's memory for an ordinary product.
#include "backends/cpu/runtime/Steps.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace neb::cpu {
namespace {

using Rows = std::span<const int64_t>;

/// Each expert's rows keep their order, so sums over them repeat bit for bit.
class Order {
public:
  Order(const Frame &frame, const format::Routed &op)
      : rows(reinterpret_cast<int64_t *>(frame.partialSums)), ends(rows + op.rows()) {
    Rows choices(frame.at<int64_t>(op.choices()), op.rows());
    std::fill_n(ends, op.experts(0) + 1, 0);
    for (int64_t expert : choices)
      ++ends[expert + 1];
    std::partial_sum(ends, ends + op.experts(0), ends);
    for (int64_t row = 0; row < op.rows(); ++row)
      rows[ends[choices[row]]++] = row;
  }

  Rows of(int64_t expert) const {
    return {rows + (expert > 0 ? ends[expert - 1] : 0), rows + ends[expert]};
  }

private:
  int64_t *rows, *ends;
};

/// One expert's product, for some of the result's columns or, in `routed_outer`, of its rows.
class Part {
public:
  Part(const Frame &frame, const format::Routed &op, int thread, int64_t expert, int64_t first,
       int64_t count)
      : frame(frame), op(op), own(frame.threads[thread]), expert(expert), first(first),
        count(count) {}

  void multiply(Rows rows) const {
    Matrix results = {reinterpret_cast<float *>(secondHalf()), count, 1};
    own.gemm->multiplyAnySize({.m = std::ssize(rows),
                               .n = count,
                               .k = op.k(),
                               .a = gather(op.lhs(), rows, 0, op.k(), own.bytes),
                               .b = frame.factor(op.rhs(), op.experts(), expert).from(0, first),
                               .c = results,
                               .inIntegers = op.in_integers()});
    Matrix all = frame.matrix(op.result(), {}, 0);
    for (int64_t index = 0; int64_t row : rows)
      std::copy_n(results.from(index++, 0).data, count, all.from(row, first).data);
  }

  void addOuter(Rows rows, bool adds) const {
    own.gemm->multiplyAnySize({.m = count,
                               .n = op.n(),
                               .k = std::ssize(rows),
                               .a = gather(op.lhs(), rows, first, count, own.bytes).transposed(),
                               .b = gather(op.rhs(), rows, 0, op.n(), secondHalf()),
                               .c = outer(),
                               .adds = adds});
  }

  void clearOuter() const { std::fill_n(outer().data, count * op.n(), 0.0F); }

private:
  Matrix outer() const { return frame.matrix(op.result(), op.experts(), expert).from(first, 0); }
  std::byte *secondHalf() const { return own.bytes + kRoutedRows * op.k() * sizeof(float); }

  Factor gather(const format::Matrices &matrix, Rows rows, int64_t column, int64_t columns,
                std::byte *memory) const {
    Factor source = frame.factor(matrix, {}, 0);
    int64_t bytes = source.bytesOf(columns);
    for (int64_t index = 0; int64_t row : rows)
      std::memcpy(memory + bytes * index++, source.from(row, column).data, bytes);
    return {memory, columns, 1, source.encoding};
  }

  const Frame &frame;
  const format::Routed &op;
  ThreadMemory &own;
  int64_t expert, first, count;
};

} // namespace

void runRouted(const Frame &frame, const format::Routed &op) {
  Order order(frame, op);
  int64_t size = op.is_outer() ? op.k() : op.n(), threads = frame.pool.size();
  frame.pool.forEach(op.experts(0) * threads, [&](int64_t task, int thread) {
    Rows rows = order.of(task / threads);
    // An expert with more than a quarter of a thread's share is divided among several.
    int64_t parts =
        std::clamp<int64_t>(divideUp(4 * threads * std::ssize(rows), op.rows()), 1, threads);
    int64_t share = roundUp(divideUp(size, parts), kBlockValues), first = task % threads * share;
    if (first >= size)
      return;
    Part part(frame, op, thread, task / threads, first, std::min(share, size - first));
    if (op.is_outer() && rows.empty() && !op.accumulate())
      part.clearOuter();
    for (size_t done = 0; done < rows.size(); done += kRoutedRows) {
      Rows some = rows.subspan(done, std::min<size_t>(kRoutedRows, rows.size() - done));
      op.is_outer() ? part.addOuter(some, op.accumulate() || done > 0) : part.multiply(some);
    }
  });
}

} // namespace neb::cpu
