#include "backends/cpu/runtime/Steps.h"

#include <algorithm>
#include <numeric>

namespace neb::cpu {

std::byte *Frame::resolve(const format::Address &address) const {
  switch (address.space()) {
  case format::SPACE_ARGUMENT:
    return bindings.arguments[address.index()] + address.offset_bytes();
  case format::SPACE_RESULT:
    return bindings.results[address.index()] + address.offset_bytes();
  case format::SPACE_VARIABLE:
    return bindings.variables[address.index()] + address.offset_bytes();
  case format::SPACE_CONSTANT:
    return constants + address.offset_bytes();
  default:
    return scratch + address.offset_bytes();
  }
}

Matrix Frame::matrix(const format::Matrices &matrices, const Sizes &batch, int64_t index) const {
  float *data = at<float>(matrices.address());
  for (int axis = batch.size() - 1; axis >= 0; --axis) {
    data += index % batch[axis] * matrices.batch_strides(axis);
    index /= batch[axis];
  }
  return {data, matrices.row_stride(), matrices.column_stride()};
}

int64_t product(const Sizes &sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

void runKernel(const Frame &frame, const format::Kernel &kernel) {
  int64_t tasks = taskCount(kernel), size = partialSumSize(kernel);
  int sums = kernel.column_sums_size();
  auto partial = [&](int64_t task, int64_t sum) {
    return frame.partialSums + (task * sums + sum) * size;
  };
  frame.pool.forEach(tasks, [&](int64_t task, int thread) {
    std::fill_n(partial(task, 0), sums * size, 0.0F);
    int64_t begin = task * kernel.rows_per_task();
    frame.call(kernel, thread, begin, std::min(begin + kernel.rows_per_task(), kernel.rows()),
               kernel.columns(), frame.threads[thread].bytes,
               [&](int64_t sum) { return partial(task, sum); });
  });
  for (int sum = 0; sum < sums; ++sum) {
    float *total = frame.at<float>(kernel.column_sums(sum));
    std::copy_n(partial(0, sum), kernel.columns(), total);
    for (int64_t task = 1; task < tasks; ++task)
      std::transform(total, total + kernel.columns(), partial(task, sum), total, std::plus());
  }
}

namespace {
/// How one matrix product is cut among threads.
struct Tiling {
  int64_t rows;
  int64_t columns;
};
} // namespace

/// Each tile packs its own copy of the panels that it reads, so the best tiles are few and near
/// to square.
static Tiling chooseTiling(const format::Matmul &matmul, int64_t wanted) {
  constexpr int64_t kLeastTileWork = 1 << 18;
  int64_t m = matmul.m(), n = matmul.n();
  wanted = std::clamp<int64_t>(m * n * matmul.k() / kLeastTileWork, 1, wanted);
  Tiling best = {m, n};
  for (int64_t across = 1; across <= wanted; ++across) {
    if (wanted % across != 0)
      continue;
    Tiling tiling = {divideUp(m, wanted / across), roundUp(divideUp(n, across), kWidestVector)};
    if (tiling.rows + tiling.columns < best.rows + best.columns)
      best = tiling;
  }
  return best;
}

Status runMatmul(const Frame &frame, const format::Matmul &matmul) {
  int64_t m = matmul.m(), n = matmul.n(), matrices = product(matmul.batch());
  Tiling tiling = chooseTiling(matmul, divideUp(frame.pool.size(), matrices));
  int64_t across = divideUp(n, tiling.columns), tiles = divideUp(m, tiling.rows) * across;
  return forEachProduct(frame.pool, matrices * tiles, [&](int64_t task, int) {
    int64_t index = task / tiles, tile = task % tiles;
    int64_t row = tile / across * tiling.rows, column = tile % across * tiling.columns;
    return gemm(std::min(tiling.rows, m - row), std::min(tiling.columns, n - column), matmul.k(), 1,
                frame.matrix(matmul.lhs(), matmul.batch(), index).from(row, 0),
                frame.matrix(matmul.rhs(), matmul.batch(), index).from(0, column),
                matmul.accumulate() ? 1 : 0,
                frame.matrix(matmul.result(), matmul.batch(), index).from(row, column));
  });
}

} // namespace neb::cpu
