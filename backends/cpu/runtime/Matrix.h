// Matrices in memory, of which one stride is 1.
#pragma once

#include "support/Packed.h"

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

/// In the order of `format::Matrices::Format`.
enum class Encoding : uint8_t { F32, Bf16, F16, Packed8, Packed4 };

/// A matrix that a product reads. Only a product's `b` may be in f16 or packed, and a packed one is
/// cut only between its blocks.
struct Factor {
  Factor(const std::byte *data, int64_t rowStride, int64_t columnStride, Encoding encoding)
      : data(data), rowStride(rowStride), columnStride(columnStride), encoding(encoding) {}
  Factor(Matrix matrix)
      : Factor(reinterpret_cast<std::byte *>(matrix.data), matrix.rowStride, matrix.columnStride,
               Encoding::F32) {}

  bool isF32() const { return encoding == Encoding::F32; }
  bool isBf16() const { return encoding == Encoding::Bf16; }
  bool isPacked() const { return encoding >= Encoding::Packed8; }
  int64_t bytesOf(int64_t elements) const {
    return isPacked() ? packedBytes(elements, encoding == Encoding::Packed8 ? 8 : 4)
                      : elements * (isF32() ? 4 : 2);
  }
  Factor transposed() const { return {data, columnStride, rowStride, encoding}; }
  Factor from(int64_t row, int64_t column) const {
    return {data + bytesOf(row * rowStride + column * columnStride), rowStride, columnStride,
            encoding};
  }

  const std::byte *data;
  int64_t rowStride;
  int64_t columnStride;
  Encoding encoding;
};

/// A second term a[m, k] b[k, n] of a product, with so small a `k` that it is best added while the
/// sums are still in registers. The rows of `a` are contiguous.
struct LowRank {
  static constexpr int64_t kMostDepth = 64;

  int64_t k = 0; ///< Zero if there is no such term.
  Matrix a = {};
  Matrix b = {};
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
  /// For a packed `b` and an `a` of f32 whose rows are contiguous; see Integers.h.
  bool inIntegers = false;
  /// Only with an `alpha` of one, and a `c` whose rows are contiguous.
  LowRank lowRank = {};
  /// In integers, each row of `a` keeps its sum, at the price of more noise. The gradient of logits
  /// needs that: beside its one, thousands of tiny probabilities would all become zeros.
  bool keepsSums = false;

  Product transposed() const {
    return {n, m, k, b.transposed(), a.transposed(), c.transposed(), alpha, adds};
  }

  /// What gives that corner of `c`.
  Product part(int64_t row, int64_t rows, int64_t column, int64_t columns) const {
    LowRank own = {lowRank.k, lowRank.a.from(row, 0), lowRank.b.from(0, column)};
    return {rows, columns,    k,   a.from(row, 0), b.from(0, column), c.from(row, column), alpha,
            adds, inIntegers, own, keepsSums};
  }
};

} // namespace neb::cpu
