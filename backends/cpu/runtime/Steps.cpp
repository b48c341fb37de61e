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

/// How many elements after the first matrix of a batch the one at `index` starts.
static int64_t offsetOf(const format::Matrices &matrices, const Sizes &batch, int64_t index) {
  int64_t offset = 0;
  for (int axis = batch.size() - 1; axis >= 0; --axis) {
    offset += index % batch[axis] * matrices.batch_strides(axis);
    index /= batch[axis];
  }
  return offset;
}

Matrix Frame::matrix(const format::Matrices &matrices, const Sizes &batch, int64_t index) const {
  return {at<float>(matrices.address()) + offsetOf(matrices, batch, index), matrices.row_stride(),
          matrices.column_stride()};
}

Factor Frame::factor(const format::Matrices &matrices, const Sizes &batch, int64_t index) const {
  Factor result(resolve(matrices.address()), matrices.row_stride(), matrices.column_stride(),
                static_cast<Encoding>(matrices.format()));
  result.data += result.bytesOf(offsetOf(matrices, batch, index));
  return result;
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

} // namespace neb::cpu
