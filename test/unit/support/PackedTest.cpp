#include "support/Packed.h"
#include "support/Files.h"
#include "support/Random.h"
#include "support/Sha256.h"

#include <gtest/gtest.h>

#include <cmath>

namespace neb {
namespace {

/// Nearly normal, and made of integers alone, so the same with every library.
std::vector<float> bellShaped(int64_t count) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) {
    int64_t sum = 0;
    for (int term = 0; term < 12; ++term)
      sum += deriveKey(term, i) >> 20;
    values[i] = float(sum - 6 * 4095) / 4096;
  }
  return values;
}

std::vector<std::byte> pack(const std::vector<float> &values, int bits) {
  std::vector<std::byte> bytes(packedBytes(std::ssize(values), bits));
  EXPECT_TRUE(packBlocks(values, bits, bytes));
  return bytes;
}

double relativeError(const std::vector<float> &values, int bits) {
  std::vector<std::byte> bytes = pack(values, bits);
  std::array<float, kBlockValues> block{};
  double errors = 0, squares = 0;
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    if (i % kBlockValues == 0)
      (bits == 8 ? unpackBlock<8> : unpackBlock<4>)(&bytes[packedBytes(i, bits)], block.data());
    errors += std::pow(double(block[i % kBlockValues]) - values[i], 2);
    squares += std::pow(double(values[i]), 2);
  }
  return std::sqrt(errors / squares);
}

TEST(Packed, LosesLittleAtAnyScale) {
  for (float scale : {1e-25F, 0.02F, -1.0F, 1e30F}) {
    std::vector<float> values = bellShaped(1 << 14);
    for (float &value : values)
      value *= scale;
    EXPECT_LT(relativeError(values, 8), 0.0056) << scale;
    EXPECT_LT(relativeError(values, 4), 0.084) << scale;
  }
}

TEST(Packed, KeepsValuesThatItCanHold) {
  std::vector<float> values(2 * kBlockValues);
  for (int i = 0; i < kBlockValues; ++i)
    values[i] = float(i % 16 - 8) / 4;
  EXPECT_EQ(relativeError(values, 4), 0);
}

TEST(Packed, RefusesWhatIsNotFinite) {
  for (float odd : {NAN, INFINITY, -INFINITY}) {
    std::vector<float> values = bellShaped(kBlockValues);
    values[7] = odd;
    std::vector<std::byte> bytes(blockBytes(4));
    EXPECT_FALSE(packBlocks(values, 4, bytes));
  }
}

/// A run's clouds pack their own weights, and pack them again when they move.
TEST(Packed, TheBitsNeverChange) {
  auto digest = [](int bits) { return sha256(asText(pack(bellShaped(4096), bits))).substr(0, 16); };
  EXPECT_EQ(digest(8), "323f2200bc367942");
  EXPECT_EQ(digest(4), "9b02cfb64ac6ea6d");
}

} // namespace
} // namespace neb
