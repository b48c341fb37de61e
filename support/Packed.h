// Frozen weights in 8 or 4 bits. Each run of 32 values along the last axis is one block: a bf16
// scale, and then a signed code for each value. A value is its code times the scale, which f32
// holds exactly. With 4 bits, byte j has the code of value j in its low half and that of value
// j + 16 in its high half, each plus 8.
#pragma once

#include "support/TensorSpec.h"

#include <bit>
#include <span>

namespace neb {

constexpr int64_t kBlockValues = 32, kScaleBytes = 2;

constexpr int64_t blockBytes(int bits) { return kScaleBytes + kBlockValues * bits / 8; }
constexpr int64_t packedBytes(int64_t values, int bits) {
  return values / kBlockValues * blockBytes(bits);
}
constexpr int64_t unpackedValues(int64_t bytes, int bits) {
  return bytes / blockBytes(bits) * kBlockValues;
}

/// The bytes that stand for a tensor whose last axis is whole blocks.
inline TensorSpec packedSpec(TensorSpec spec, int bits) {
  spec.dtype = DType::I8;
  spec.shape.back() = packedBytes(spec.shape.back(), bits);
  return spec;
}

/// Fills `packed`, with the same bits on every machine. Returns false if a value is not finite.
[[nodiscard]] bool packBlocks(std::span<const float> values, int bits, std::span<std::byte> packed);

template <int Bits>
[[gnu::always_inline]] inline void unpackBlock(const std::byte *__restrict block,
                                               float *__restrict values) {
  auto scale = std::bit_cast<float>(uint32_t(block[0]) << 16 | uint32_t(block[1]) << 24);
  const std::byte *codes = block + kScaleBytes;
  for (int64_t i = 0; i < kBlockValues * Bits / 8; ++i) {
    if constexpr (Bits == 8) {
      values[i] = float(int8_t(codes[i])) * scale;
    } else {
      values[i] = float((int(codes[i]) & 15) - 8) * scale;
      values[i + kBlockValues / 2] = float((int(codes[i]) >> 4) - 8) * scale;
    }
  }
}

} // namespace neb
