// Turns one panel's worth of a weight into floats, within the cache. Like the loops of Panels.h,
// these are inlined into a function for each instruction set, and vectorized there.
#pragma once

#include "backends/cpu/runtime/Panels.h"

#include <bit>
#include <utility>

namespace neb::cpu::panels {

/// No step of this makes a denormal f32, which a stage would flush to zero.
NEB_INLINE float widenHalf(uint16_t half) {
  uint32_t size = half & 0x7fffU,
           rebased = (size << 13) + (size >= 0x7c00 ? 224U << 23 : 112U << 23);
  float value = size < 0x400 ? float(int32_t(size)) * 0x1p-24F : std::bit_cast<float>(rebased);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(value) | (half & 0x8000U) << 16);
}

template <int Bits>
NEB_INLINE void unpackLine(const std::byte *line, int64_t length, float *target) {
  for (int64_t block = 0; block < length / kBlockValues; ++block)
    unpackBlock<Bits>(line + block * blockBytes(Bits), target + block * kBlockValues);
}

/// Returns the same corner of `matrix` as floats in `target`, with the same axis contiguous.
NEB_INLINE Factor decodeMatrix(Factor matrix, int64_t rows, int64_t columns, bool roundsToBf16,
                               float *target) {
  bool isTransposed = matrix.columnStride != 1;
  if (isTransposed) {
    matrix = matrix.transposed();
    std::swap(rows, columns);
  }
  for (int64_t row = 0; row < rows; ++row) {
    const std::byte *line = matrix.from(row, 0).data;
    float *values = target + row * columns;
    if (matrix.encoding == Encoding::Packed4)
      unpackLine<4>(line, columns, values);
    else if (matrix.encoding == Encoding::Packed8)
      unpackLine<8>(line, columns, values);
    else
      for (int64_t column = 0; column < columns; ++column)
        values[column] = widenHalf(reinterpret_cast<const uint16_t *>(line)[column]);
  }
  for (float &value : std::span(target, roundsToBf16 ? rows * columns : 0)) {
    auto bits = std::bit_cast<uint32_t>(value);
    value = std::bit_cast<float>((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
  }
  Matrix decoded = {target, columns, 1};
  return isTransposed ? decoded.transposed() : decoded;
}

} // namespace neb::cpu::panels
