// Matrices in memory, of which one stride is 1.
#pragma once

#include <cstddef>
#include <cstdint>

namespace neb::cpu {

struct Matrix {
  float *data;
  int64_t rowStride;
  int64_t columnStride;

  Matrix transposed() const { return {data, columnStride, rowStride}; }
  Matrix from(int64_t row, int64_t column) const {
    return {data + row * rowStride + column * columnStride, rowStride, columnStride};
  }
};

/// A matrix that a product reads, of f32 or of bf16.
struct Factor {
  Factor(const std::byte *data, int64_t rowStride, int64_t columnStride, bool isBf16)
      : data(data), rowStride(rowStride), columnStride(columnStride), isBf16(isBf16) {}
  Factor(Matrix matrix)
      : Factor(reinterpret_cast<std::byte *>(matrix.data), matrix.rowStride, matrix.columnStride,
               false) {}

  int64_t elementBytes() const { return isBf16 ? 2 : 4; }
  Factor transposed() const { return {data, columnStride, rowStride, isBf16}; }
  Factor from(int64_t row, int64_t column) const {
    return {data + (row * rowStride + column * columnStride) * elementBytes(), rowStride,
            columnStride, isBf16};
  }

  const std::byte *data;
  int64_t rowStride;
  int64_t columnStride;
  bool isBf16;
};

/// c[m, n] = alpha a[m, k] b[k, n], or c += that. No size is zero.
struct Product {
  int64_t m;
  int64_t n;
  int64_t k;
  Factor a;
  Factor b;
  Matrix c;
  float alpha = 1;
  bool adds = false;

  Product transposed() const {
    return {n, m, k, b.transposed(), a.transposed(), c.transposed(), alpha, adds};
  }
};

} // namespace neb::cpu
