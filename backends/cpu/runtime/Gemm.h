// Single-threaded matrix products. This is the only door to oneDNN.
#pragma once

#include <cstdint>

namespace neb::cpu {

/// A matrix in memory, of which one stride is 1.
struct Matrix {
  float *data;
  int64_t rowStride;
  int64_t columnStride;

  Matrix transposed() const { return {data, columnStride, rowStride}; }
  Matrix from(int64_t row, int64_t column) const {
    return {data + row * rowStride + column * columnStride, rowStride, columnStride};
  }
};

/// c[m, n] = alpha a[m, k] b[k, n] + beta c, on the calling thread. With beta 0, c is not read.
/// Returns false if oneDNN could not allocate its packing buffers.
[[nodiscard]] bool gemm(int64_t m, int64_t n, int64_t k, float alpha, Matrix a, Matrix b,
                        float beta, Matrix c);

} // namespace neb::cpu
