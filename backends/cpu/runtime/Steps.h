// Running each kind of step. All of them split their work into tasks whose results do not depend
// on the thread that takes them, so runs repeat bit for bit.
#pragma once

#include "backends/cpu/Program.h"
#include "backends/cpu/runtime/Gemm.h"
#include "backends/cpu/runtime/ThreadPool.h"
#include "runtime/device/Device.h"

namespace neb::cpu {

using Sizes = google::protobuf::RepeatedField<int64_t>;

struct ThreadMemory {
  std::byte *bytes;
  std::vector<std::byte *> operands; ///< Room for those of any kernel.
  std::unique_ptr<Gemm> gemm;
  std::vector<Product> products; ///< Those of its present task.
};

/// Everything that the steps of a running stage can reach.
struct Frame {
  ThreadPool &pool;
  std::span<const KernelFunction> functions;
  std::span<ThreadMemory> threads;
  std::byte *scratch;
  std::byte *constants;
  float *partialSums;
  const StageBindings &bindings;

  /// Not for the task space, which only the running step knows.
  std::byte *resolve(const format::Address &address) const;

  template <typename T>
  T *at(const format::Address &address) const {
    return reinterpret_cast<T *>(resolve(address));
  }

  /// The matrix at row-major position `index` of a batch with the sizes `batch`.
  Matrix matrix(const format::Matrices &matrices, const Sizes &batch, int64_t index) const;
  Factor factor(const format::Matrices &matrices, const Sizes &batch, int64_t index) const;

  /// Calls a generated function, where `taskBuffer(i)` gives the address of task buffer `i`.
  template <typename TaskBuffer>
  void call(const format::Kernel &kernel, int thread, int64_t rowBegin, int64_t rowEnd,
            int64_t columns, std::byte *temporaries, TaskBuffer taskBuffer) const {
    std::byte **operand = threads[thread].operands.data();
    for (const format::Address &address : kernel.operands())
      *operand++ = address.space() == format::SPACE_TASK
                       ? reinterpret_cast<std::byte *>(taskBuffer(address.index()))
                       : resolve(address);
    functions[kernel.function()](threads[thread].operands.data(), kernel.parameters().data(),
                                 rowBegin, rowEnd, columns, temporaries);
  }
};

int64_t product(const Sizes &sizes);

void runKernel(const Frame &frame, const format::Kernel &kernel);
Status runMatmul(const Frame &frame, const format::Matmul &matmul);
void runRouted(const Frame &frame, const format::Routed &routed);
Status runMatrixScan(const Frame &frame, const format::MatrixScan &scan);
Status runAttention(const Frame &frame, const format::Attention &attention);
void runScatter(const Frame &frame, const format::Scatter &scatter);
void runCumsum(const Frame &frame, const format::Cumsum &cumsum);
Status runSvd(const Frame &frame, const format::Svd &svd);

/// `ThreadPool::forEach` for tasks that return whether all their products succeeded.
template <typename Body>
Status forEachProduct(ThreadPool &pool, int64_t tasks, const Body &body) {
  std::atomic<bool> failed = false;
  pool.forEach(tasks, [&](int64_t task, int thread) {
    if (!body(task, thread))
      failed = true;
  });
  if (failed)
    return systemFailure("oneDNN ran out of memory; use more micro-batches or more clouds");
  return {};
}

} // namespace neb::cpu
