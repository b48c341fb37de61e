// The inner loops of a product in integers, between activations and a packed weight.
//
// AVX2 multiplies and sums 16-bit integers nearly as fast as bytes, which it would take with only 7
// bits on one side. So both sides are rounded to 12 bits, a block of the depth at a time: `a` with
// a scale for each row, and `b` with one for each column, which takes in the weight's own scales.
// That leaves an outlier's neighbours some digits, and serves a weight in either direction. The
// sums are exact, so every instruction set gives the same ones.
//
// Two neighbours along `k` make one word, which lies where Panels.h would have one float.
#pragma once

#include "backends/cpu/Units.h"
#include "backends/cpu/runtime/Panels.h"

#include <algorithm>
#include <bit>

namespace neb::cpu::panels {

constexpr int kLargestCode = 1930;
static_assert(kBlockDepth * kLargestCode * kLargestCode <= INT32_MAX);

/// Tiles take two words at a time.
constexpr int64_t wordsFor(int64_t depth) { return roundUp(depth, 4) / 2; }

using Code [[gnu::may_alias]] = int16_t;

/// A sum with this leaves the nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23F;

NEB_INLINE int16_t nearestCode(float value) {
  return static_cast<int16_t>(std::bit_cast<int32_t>(value + kRounder));
}

/// The scale of values up to `largest`, and its inverse. The first is not finite if a value is not.
struct Scale {
  /// Magnitudes are compared by their bits, where a NaN is the largest.
  explicit Scale(int32_t largest)
      : unit(std::bit_cast<float>(largest) / kLargestCode),
        inverse(unit > 0x1p-120F ? 1 / unit : 0) {}

  float unit, inverse;
};

/// Rounds running sums in place of single values, so that many small values still add up to a code.
/// Returns how many it has taken.
NEB_INLINE int64_t roundKeepingSum(const float *values, int64_t count, float inverse, Code *codes) {
  constexpr int kSums = 8;
  using Integers = Vector<int32_t, kSums>;
  Vector<float, kSums> sums = {}, next;
  auto before = Integers(sums + kRounder);
  for (int64_t i = 0; i + kSums <= count; i += kSums) {
    load<kSums>(next, values + i);
    sums += next * inverse;
    auto rounded = Integers(sums + kRounder);
    auto own = __builtin_convertvector(rounded - before, Vector<int16_t, kSums>);
    std::memcpy(codes + i, &own, sizeof own);
    before = rounded;
  }
  return count / kSums * kSums;
}

/// Rounds a corner of `a` into the rows of a block.
NEB_INLINE void roundBlock(Factor a, int64_t rows, int64_t depth, bool keepsSums, float *block,
                           float *scales) {
  for (int64_t row = 0; row < rows; ++row) {
    const auto *__restrict values = reinterpret_cast<const float *>(a.from(row, 0).data);
    auto *__restrict codes = reinterpret_cast<Code *>(block + row * kBlockPitch);
    for (int64_t i = 0; row + 2 < rows && i < depth; i += kLineBytes / sizeof(float))
      __builtin_prefetch(values + 2 * a.rowStride + i);
    int32_t largest = 0;
    for (int64_t i = 0; i < depth; ++i)
      largest = std::max(largest, std::bit_cast<int32_t>(values[i]) & INT32_MAX);
    Scale scale(largest);
    for (int64_t i = keepsSums ? roundKeepingSum(values, depth, scale.inverse, codes) : 0;
         i < depth; ++i)
      codes[i] = nearestCode(values[i] * scale.inverse);
    std::fill_n(codes + depth, roundUp(depth, kBlockValues) - depth, 0);
    scales[row] = scale.unit;
  }
}

NEB_INLINE int32_t scaleBitsOf(const std::byte *block) {
  uint16_t half = 0;
  std::memcpy(&half, block, sizeof half);
  return static_cast<int32_t>(uint32_t{half} << 16);
}

/// That of `count` blocks which lie `stride` bytes apart, in units of their lowest code.
NEB_INLINE Scale scaleOfBlocks(const std::byte *first, int64_t count, int64_t stride) {
  int32_t largest = 0;
  for (int64_t i = 0; i < count; ++i)
    largest = std::max(largest, scaleBitsOf(first + i * stride) & INT32_MAX);
  return Scale(largest);
}

using HalfBlock = Vector<int16_t, kBlockValues / 2>;

/// Gives one block's values as codes of `scale`. Its own codes, as fractions of the lowest, are
/// multiplied by the ratio of the two scales.
template <int Bits>
NEB_INLINE void recodeBlock(const std::byte *block, Scale scale, HalfBlock (&codes)[2]) {
  using Wide = Vector<int32_t, kBlockValues / 2>;
  // With four more bits, of which the high half of the product keeps three.
  int16_t ratio = nearestCode(std::bit_cast<float>(scaleBitsOf(block)) * (16 * scale.inverse));
  Wide ratios = __builtin_convertvector(HalfBlock{} + ratio, Wide);
  for (int half : {0, 1}) {
    Vector<uint8_t, kBlockValues / 2> own;
    std::memcpy(&own, block + kScaleBytes + (Bits == 8 ? half * sizeof own : 0), sizeof own);
    HalfBlock fractions = __builtin_convertvector(own, HalfBlock);
    if constexpr (Bits == 8)
      fractions <<= 8;
    else
      fractions = (fractions ^ 0x88) >> (4 * half) << 12;
    Wide products = __builtin_convertvector(fractions, Wide) * ratios;
    codes[half] = (__builtin_convertvector(products >> 16, HalfBlock) + 4) >> 3;
  }
}

/// Returns a corner of `b` as a matrix of words in `target`.
template <int Bits>
NEB_INLINE Factor recodeMatrix(Factor b, int64_t depth, int64_t columns, float *target,
                               float *scales) {
  constexpr float kLowestCode = 1 << (Bits - 1);
  constexpr int64_t kBytes = blockBytes(Bits);
  auto *codes = reinterpret_cast<Code *>(target);
  if (b.columnStride != 1) { // The weight's blocks run along the depth.
    int64_t blocks = depth / kBlockValues, pitch = packedBytes(b.columnStride, Bits);
    for (int64_t column = 0; column < columns; ++column) {
      const std::byte *line = b.data + column * pitch;
      Scale scale = scaleOfBlocks(line, blocks, kBytes);
      for (int64_t block = 0; block < blocks; ++block, codes += kBlockValues) {
        HalfBlock halves[2];
        recodeBlock<Bits>(line + block * kBytes, scale, halves);
        std::memcpy(codes, halves, sizeof halves);
      }
      scales[column] = scale.unit * kLowestCode;
    }
    return Matrix{target, 1, depth / 2};
  }
  int64_t pitch = packedBytes(b.rowStride, Bits);
  for (int64_t column = 0; column < columns; column += kBlockValues) {
    const std::byte *first = b.data + packedBytes(column, Bits);
    Scale scale = scaleOfBlocks(first, depth, pitch);
    for (int64_t word = 0; word < wordsFor(depth); ++word) {
      using Words = Vector<uint32_t, kBlockValues / 2>;
      using Bits16 = Vector<uint16_t, kBlockValues / 2>;
      // Past the depth, `a` has zeros.
      HalfBlock even[2], odd[2];
      recodeBlock<Bits>(first + std::min(2 * word, depth - 1) * pitch, scale, even);
      recodeBlock<Bits>(first + std::min(2 * word + 1, depth - 1) * pitch, scale, odd);
      for (int half : {0, 1}) {
        Words pairs = __builtin_convertvector(Bits16(even[half]), Words) |
                      __builtin_convertvector(Bits16(odd[half]), Words) << 16;
        std::memcpy(target + word * columns + column + half * kBlockValues / 2, &pairs,
                    sizeof pairs);
      }
    }
    std::fill_n(scales + column, kBlockValues, scale.unit * kLowestCode);
  }
  return Matrix{target, columns, 1};
}

/// `Isa::addPairs(sums, a, b)` adds to each lane the two products of its word's halves.
///
/// Where that takes a multiplication and an addition, processors have more units for the second.
/// Winograd (1968) trades one for the other: a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1,
/// whose last two terms are summed once for each row and for each column. Those are their *excess*.
template <typename Isa>
NEB_INLINE void findRowExcess(const float *block, int64_t rows, int64_t words, int32_t *excess) {
  for (int64_t row = 0; row < rows; ++row) {
    typename Isa::Words sums = {}, own, next;
    for (int64_t word = 0; word < words; word += Isa::kLanes) {
      std::memcpy(&own, block + row * kBlockPitch + word, sizeof own);
      std::memcpy(&next, block + row * kBlockPitch + word + 1, sizeof next);
      Isa::addPairs(sums, own, next);
    }
    excess[row] = 0;
    for (int lane = 0; lane < Isa::kLanes; lane += 2)
      excess[row] += sums[lane];
  }
}

template <typename Isa>
NEB_INLINE void findColumnExcess(const float *strip, int64_t words, int32_t *excess) {
  typename Isa::Words sums[Isa::kWidth / Isa::kLanes] = {}, first, second;
  for (int64_t word = 0; word < words; word += 2)
    for (size_t vector = 0; vector < std::size(sums); ++vector) {
      std::memcpy(&first, strip + word * Isa::kWidth + vector * Isa::kLanes, sizeof first);
      std::memcpy(&second, strip + (word + 1) * Isa::kWidth + vector * Isa::kLanes, sizeof second);
      Isa::addPairs(sums[vector], first, second);
    }
  std::memcpy(excess, sums, sizeof sums);
}

template <typename Isa, int Rows, int Vectors>
NEB_INLINE void multiplyIntegerTile(const Tile &tile) {
  constexpr int kLanes = Isa::kLanes, kStride = Isa::kTradesProducts ? 2 : 1;
  using Words = Isa::Words;
  using Codes = Vector<int16_t, 2 * kLanes>;
  Words exact[Rows][Vectors] = {}, across[kStride][Vectors], down[kStride];
  if constexpr (Isa::kTradesProducts) {
    std::memcpy(across[0], tile.columnExcess, sizeof across[0]);
    for (int64_t row = 0; row < Rows; ++row)
      for (int64_t vector = 0; vector < Vectors; ++vector)
        exact[row][vector] = -across[0][vector] - tile.rowExcess[row];
  }
  auto step = [&](const float *a, const float *b) NEB_INLINED {
    for (int word = 0; word < kStride; ++word)
      for (int64_t vector = 0; vector < Vectors; ++vector)
        std::memcpy(&across[word][vector], b + word * Isa::kWidth + vector * kLanes, sizeof(Words));
#pragma GCC unroll 6
    for (int64_t row = 0; row < Rows; ++row) {
      for (int word = 0; word < kStride; ++word) {
        int32_t pair = 0;
        std::memcpy(&pair, a + row * kBlockPitch + word, sizeof pair);
        down[word] = Words{} + pair;
      }
#pragma GCC unroll 4
      for (int64_t vector = 0; vector < Vectors; ++vector)
        if constexpr (Isa::kTradesProducts)
          Isa::addPairs(exact[row][vector], Words(Codes(down[0]) + Codes(across[1][vector])),
                        Words(Codes(down[1]) + Codes(across[0][vector])));
        else
          Isa::addPairs(exact[row][vector], down[0], across[0][vector]);
    }
  };
  forEachStep<Isa::kWidth, Rows, Vectors * kLanes, kStride>(tile, step);

  Vector<float, kLanes> sums[Rows][Vectors];
#pragma GCC unroll 4
  for (int64_t vector = 0; vector < Vectors; ++vector) {
    Vector<float, kLanes> scales;
    load<kLanes>(scales, tile.columnScales + vector * kLanes);
#pragma GCC unroll 6
    for (int64_t row = 0; row < Rows; ++row)
      sums[row][vector] = __builtin_convertvector(exact[row][vector], Vector<float, kLanes>) *
                          scales * tile.rowScales[row];
  }
  finishTile<kLanes, Isa::kWidth>(tile, sums);
}

} // namespace neb::cpu::panels
