#include "runtime/engine/Packing.h"
#include "support/Elements.h"
#include "test/sim/HashDevice.h"
#include "test/unit/runtime/Expectations.h"

#include <cmath>
#include <random>

namespace neb {
namespace {

std::string bytesOf(DType dtype, const std::vector<int64_t> &values) {
  std::string bytes(values.size() * byteWidth(dtype), '\0');
  convertElements(DType::I64, std::as_bytes(std::span(values)), dtype,
                  std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

TEST(Packing, IsLossless) {
  sim::Dice dice(0);
  for (int trial = 0; trial < 3000; ++trial) {
    auto dtype = DType(dice.between(0, int(DType::F64)));
    std::vector<int64_t> values(dice.between(0, 20));
    int shift = dice.between(0, 63);
    uint64_t base = dice.chance(0.5) ? dice.bits() : 0;
    for (int64_t &value : values)
      value = int64_t(base + uint64_t(int64_t(dice.bits()) >> shift));
    std::string bytes = bytesOf(dtype, values);
    ASSERT_EQ(must(unpack({dtype, {int64_t(values.size())}}, pack(dtype, bytes))), bytes);
  }
}

TEST(Packing, TakesOnlyTheBitsOfTheRange) {
  auto packedBytes = [](DType dtype, const std::vector<int64_t> &values) {
    return pack(dtype, bytesOf(dtype, values)).data().size();
  };
  EXPECT_EQ(packedBytes(DType::Bool, {1, 0, 1, 1, 0, 0, 1, 0}), 1U);
  EXPECT_EQ(packedBytes(DType::I8, {-7, 7, 0, 3}), 2U);
  EXPECT_EQ(packedBytes(DType::I64, {0, 30521, 5, 6, 7, 8, 9, 10}), 15U);
  EXPECT_EQ(packedBytes(DType::I32, {42, 42, 42}), 0U);
}

TEST(Packing, RefusesATensorOfAnotherSize) {
  proto::Tensor tensor = pack(DType::I32, bytesOf(DType::I32, {0, 255}));
  EXPECT_FALSE(unpack({DType::I32, {3}}, tensor));
  EXPECT_FALSE(unpack({DType::F32, {2}}, tensor));
}

constexpr size_t kTokens = 64, kWidth = 384;

/// Normal values, with zeros in the last `padding` tokens. Integers are rounded.
std::string tokensOf(DType dtype, double deviation, size_t padding = 0) {
  std::mt19937 random(0); // NOLINT(bugprone-random-generator-seed): the test must repeat.
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(kTokens * kWidth);
  for (float &value : std::span(values).first((kTokens - padding) * kWidth))
    value = normal(random);
  std::string bytes(values.size() * byteWidth(dtype), '\0');
  if (isFloat(dtype))
    convertElements(DType::F32, std::as_bytes(std::span(values)), dtype,
                    std::as_writable_bytes(std::span(bytes)));
  else
    std::ranges::transform(values, bytes.begin(), [](float x) { return char(std::lround(x)); });
  return bytes;
}

/// Also checks that they come back.
double bitsPerValue(DType dtype, const std::string &bytes) {
  proto::Tensor tensor = pack(dtype, bytes);
  EXPECT_EQ(must(unpack({dtype, {kTokens, kWidth}}, tensor)), bytes);
  return 8.0 * tensor.data().size() / (kTokens * kWidth);
}

TEST(Packing, TakesForCodesLittleMoreThanTheirEntropy) {
  for (double deviation : {0.8, 1.5, 3.0, 6.0, 25.0}) {
    double entropy = 2.047 + std::log2(deviation * deviation + 1.0 / 12) / 2;
    EXPECT_LT(bitsPerValue(DType::I8, tokensOf(DType::I8, deviation)), entropy + 0.12) << deviation;
  }
}

TEST(Packing, TakesNextToNothingForTokensOfZeros) {
  for (DType dtype : {DType::I8, DType::F16, DType::BF16, DType::F32})
    for (double deviation : {1.5, 25.0})
      EXPECT_LT(bitsPerValue(dtype, tokensOf(dtype, deviation, kTokens / 2)),
                0.52 * bitsPerValue(dtype, tokensOf(dtype, deviation)));
}

TEST(Packing, LeavesOtherFloatsAlone) {
  for (DType dtype : {DType::F16, DType::BF16, DType::F32})
    EXPECT_EQ(bitsPerValue(dtype, tokensOf(dtype, 1)), 8 * byteWidth(dtype));
}

TEST(Packing, IsLosslessForCodesOfAnyCountAndRange) {
  sim::Dice dice(0);
  for (int trial = 0; trial < 100; ++trial) {
    int64_t least = dice.between(-128, 0), range = 1 << dice.between(0, 7);
    std::vector<int64_t> values(dice.between(200, 3000));
    for (int64_t &value : values)
      value = least + (dice.chance(0.7) ? 0 : dice.between(0, range - 1));
    std::string bytes = bytesOf(DType::I8, values);
    ASSERT_EQ(must(unpack({DType::I8, {int64_t(values.size())}}, pack(DType::I8, bytes))), bytes);
  }
}

TEST(Packing, RefusesAFrameThatIsCutOrOfAnotherSize) {
  proto::Tensor tensor = pack(DType::I8, tokensOf(DType::I8, 3));
  ASSERT_TRUE(tensor.compressed());
  EXPECT_FALSE(unpack({DType::I8, {kTokens - 1, kWidth}}, tensor));
  EXPECT_FALSE(unpack({DType::I8, {kTokens + 1, kWidth}}, tensor));
  tensor.mutable_data()->pop_back();
  EXPECT_FALSE(unpack({DType::I8, {kTokens, kWidth}}, tensor));
}

} // namespace
} // namespace neb
