#include "backends/cpu/runtime/Gemm.h"

#include <dlfcn.h>
#include <oneapi/dnnl/dnnl.h>

#include <algorithm>

namespace neb::cpu {

/// Keeps oneDNN from starting threads beside ours. The setting belongs to the calling thread, and
/// is looked up by name because it must reach whichever OpenMP runtime oneDNN was built with.
static bool holdOpenMpToThisThread() {
  if (void *setThreads = dlsym(RTLD_DEFAULT, "omp_set_num_threads"))
    reinterpret_cast<void (*)(int)>(setThreads)(1);
  return true;
}

namespace {
/// How BLAS describes a row-major operand.
struct Storage {
  char transpose;
  int64_t leadingDimension;
};
} // namespace

/// The stride of an axis of size one means nothing, but BLAS still checks it.
static Storage storageOf(Matrix matrix, int64_t rows, int64_t columns) {
  if (matrix.columnStride == 1 || columns == 1)
    return {'N', rows == 1 ? columns : matrix.rowStride};
  return {'T', std::max(matrix.columnStride, rows)};
}

// `dnnl_sgemm` matches the matmul primitive on transformer shapes, takes sizes at run time, and is
// the same in oneDNN 2 and 3.
bool gemm(int64_t m, int64_t n, int64_t k, float alpha, Matrix a, Matrix b, float beta, Matrix c) {
  [[maybe_unused]] thread_local bool held = holdOpenMpToThisThread();
  Storage result = storageOf(c, m, n);
  if (result.transpose == 'T')
    return gemm(n, m, k, alpha, b.transposed(), a.transposed(), beta, c.transposed());
  Storage left = storageOf(a, m, k), right = storageOf(b, k, n);
  return dnnl_sgemm(left.transpose, right.transpose, m, n, k, alpha, a.data, left.leadingDimension,
                    b.data, right.leadingDimension, beta, c.data,
                    result.leadingDimension) == dnnl_success;
}

} // namespace neb::cpu
