// Only operations whose results IEEE 754 fixes are used, in a fixed order, and none is fused.
#include "support/Packed.h"

#include <algorithm>
#include <array>
#include <cassert>
#include <cmath>
#include <cstring>

namespace neb {
namespace {

using Lanes [[gnu::vector_size(16)]] = float;
using Block = std::array<Lanes, kBlockValues / 4>;

/// A block with no greater value is all zeros, so that no scale is a denormal number.
constexpr float kLeastExtreme = 0x1p-100F;

float sumOf(Lanes lanes) { return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]); }

/// The nearest of the codes from `-limit` to `limit - 1`.
Lanes nearestCodes(Lanes values, float limit) {
  constexpr float kRounder = 0x1.8p23F;
  Lanes least = Lanes{} - limit, most = Lanes{} + (limit - 1);
  values = values > least ? values : least;
  values = values < most ? values : most;
  return (values + kRounder) - kRounder;
}

/// For a block whose extreme value is 1. That takes the lowest code, as the only one without a
/// mirror image. Of a few scales near there, this returns the one with the least squared error.
/// Large values count more in it, since clipping them costs a model most.
float searchScale(const Block &block, float limit) {
  Lanes squares = {};
  for (Lanes values : block)
    squares += values * values;
  float floor = sumOf(squares) / kBlockValues, bestScale = -1 / limit, bestGain = 0;
  for (float shift : {-0.9F, -0.6F, -0.3F, 0.0F, 0.3F, 0.6F, 0.9F}) {
    Lanes along = {}, norm = {};
    for (Lanes values : block) {
      Lanes codes = nearestCodes(values * -(limit + shift), limit);
      Lanes weighted = (values * values + floor) * codes;
      along += weighted * values;
      norm += weighted * codes;
    }
    float scale = sumOf(along) / sumOf(norm);
    if (float gain = scale * sumOf(along); gain > bestGain) {
      bestGain = gain;
      bestScale = scale;
    }
  }
  return bestScale;
}

/// The bits of the nearest bf16.
uint32_t roundScale(float scale) { return (std::bit_cast<uint32_t>(scale) + 0x8000) >> 16; }

bool packBlock(const float *values, int bits, std::byte *packed) {
  Block block;
  std::memcpy(block.data(), values, sizeof block);
  Lanes least = {}, most = {}, poison = {};
  for (Lanes lanes : block) {
    least = lanes < least ? lanes : least;
    most = lanes > most ? lanes : most;
    poison += lanes * 0;
  }
  if (std::isnan(sumOf(poison)))
    return false;
  float low = std::min({least[0], least[1], least[2], least[3]});
  float high = std::max({most[0], most[1], most[2], most[3]});
  float extreme = high > -low ? high : low, limit = float(1 << (bits - 1));

  uint32_t scale = 0;
  std::array<int, kBlockValues> codes = {};
  if (std::abs(extreme) >= kLeastExtreme) {
    Block relative = block;
    for (Lanes &lanes : relative)
      lanes *= 1 / extreme;
    // With 8 bits a search would gain less than the scale's own rounding loses.
    scale = roundScale(extreme * (bits == 4 ? searchScale(relative, limit) : -1 / (limit - 0.5F)));
    float inverse = 1 / std::bit_cast<float>(scale << 16);
    for (size_t i = 0; i < block.size(); ++i) {
      Lanes nearest = nearestCodes(block[i] * inverse, limit);
      for (int lane = 0; lane < 4; ++lane)
        codes[4 * i + lane] = int(nearest[lane]);
    }
  }
  packed[0] = std::byte(scale & 255);
  packed[1] = std::byte(scale >> 8);
  if (bits == 8)
    std::ranges::transform(codes, packed + kScaleBytes, [](int code) { return std::byte(code); });
  else
    for (int i = 0; i < kBlockValues / 2; ++i)
      packed[kScaleBytes + i] = std::byte((codes[i] + 8) | (codes[i + kBlockValues / 2] + 8) << 4);
  return true;
}

} // namespace

bool packBlocks(std::span<const float> values, int bits, std::span<std::byte> packed) {
  assert(values.size() % kBlockValues == 0 &&
         std::ssize(packed) == packedBytes(std::ssize(values), bits));
  for (int64_t start = 0; start < std::ssize(values); start += kBlockValues)
    if (!packBlock(&values[start], bits, &packed[packedBytes(start, bits)]))
      return false;
  return true;
}

} // namespace neb
