#include "ir/Decompose.h"
#include "passes/compress/Channel.h"
#include "test/unit/passes/Workbench.h"

#include <cmath>

using namespace mlir;

namespace neb {
namespace {

constexpr int64_t kLength = 10, kWidth = 128;

/// One tensor's trip through a codec.
struct Trip : Workbench {
  explicit Trip(StringRef codec, int64_t width = kWidth, int64_t rows = 1, int64_t length = kLength)
      : Workbench(GraphMode::Train, rows) {
    auto type = RankedTensorType::get({rows, length, width}, ops.getF32Type());
    Value sent = input(InputRole::Data, "x", draw(type, -1, 1));
    Value keys =
        input(InputRole::Batch, "keys", draw(type.clone({rows}, ops.getI32Type()), 0, 1e9));
    auto send = [&](Value part) {
      bytes += bytesOf(part);
      return part;
    };
    Delivery delivery = buildCodec(*Codec::parse(codec), sent, {{b, keys}, {b, keys}, send});
    b.create<OutputOp>("y", delivery.restored);
    b.create<OutputOp>("error", delivery.squaredError);
  }

  std::vector<double> &sent() { return inputs.at("x").reals; }
  std::vector<int64_t> &keys() { return inputs.at("keys").integers; }
  std::vector<double> received() { return run().at("y").reals; }

  double largestError(size_t from = 0) {
    double largest = 0;
    std::vector<double> restored = received();
    for (auto [x, y] : llvm::drop_begin(llvm::zip(sent(), restored), from))
      largest = std::isfinite(y) ? std::max(largest, std::abs(x - y)) : HUGE_VAL;
    return largest;
  }

  double squaredError(const std::vector<double> &restored) {
    double sum = 0;
    for (auto [x, y] : llvm::zip(sent(), restored))
      sum += (x - y) * (x - y);
    return sum;
  }

  double relativeError() {
    return std::sqrt(squaredError(received()) / squaredError(std::vector<double>(sent().size())));
  }

  int64_t bytes = 0;
};

TEST(Codec, TextRoundTrips) {
  for (const char *text : {"none", "auto", "fp16", "int8", "int3", "svd(0.6)", "fp16(svd(0.25))",
                           "topk(0.2)", "int4(topk(0.5))"})
    EXPECT_EQ(Codec::parse(text)->str(), text);
  for (const char *text : {"", "fp61", "int1", "svd", "svd(0)", "topk(1.5)", "svd(0.5",
                           "int8(fp16)", "svd(fp16)", "fp16(auto)", "svd(nan)", "topk(svd(0.5))"})
    EXPECT_FALSE(Codec::parse(text)) << text;
}

TEST(Codec, TypesBoundWhatCrosses) {
  EXPECT_EQ(Trip("fp16").bytes, kLength * kWidth * 2);
  EXPECT_EQ(Trip("int8").bytes, kLength * (kWidth + 4 * 2));
  EXPECT_EQ(Trip("svd(0.6)").bytes, 6 * (kLength + kWidth + 1) * 4);
  EXPECT_EQ(Trip("topk(0.25)").bytes, kLength * (32 * 4 + kWidth));
}

TEST(Codec, FloatsAreWithinHalfAStep) {
  EXPECT_LE(Trip("fp16").largestError(), 0x1p-12);
  EXPECT_LE(Trip("bf16").largestError(), 0x1p-9);
  EXPECT_LE(Trip("svd(1)").largestError(), 1e-6);
  EXPECT_EQ(Trip("topk(1)").largestError(), 0);
}

TEST(Codec, EachBitHalvesTheError) {
  // The greatest of 32 normal values is about 2.4 deviations, and a step's error is 1 / sqrt(12).
  for (int bits : {8, 6, 5, 4, 3, 2})
    for (int64_t width : {8, 17, 128, 131})
      EXPECT_LT(Trip(fmt::format("int{}", bits), width).relativeError(),
                0.9 / ((1 << (bits - 1)) - 0.5))
          << bits << " bits, width " << width;
}

TEST(Codec, CodesFitTheirBits) {
  for (int bits : {8, 4, 2}) {
    Trip trip(fmt::format("int{}", bits), kWidth, 4);
    trip.b.create<OutputOp>("codes", (*trip.graph.getOps<QuantizeOp>().begin()).getCodes());
    for (auto [i, x] : llvm::enumerate(trip.sent())) // After rotation, all are the greatest.
      x = i % 32 == 0 ? 1 + i / 5120.0 : 0;
    std::vector<int64_t> codes = trip.run().at("codes").integers;
    EXPECT_GE(*llvm::min_element(codes), -(1 << (bits - 1)));
    EXPECT_LT(*llvm::max_element(codes), 1 << (bits - 1));
    EXPECT_LT(trip.relativeError(), 0.4 / ((1 << (bits - 1)) - 0.5));
  }
}

TEST(Codec, RoundingHasNoBias) {
  constexpr int kDraws = 100;
  Trip trip("int3", 64, 1, 2);
  double once = trip.squaredError(trip.received());
  std::vector<double> mean(trip.sent().size());
  for (int key = 0; key < kDraws; ++key) {
    trip.keys() = {key};
    for (auto [sum, y] : llvm::zip(mean, trip.received()))
      sum += y / kDraws;
  }
  EXPECT_LT(trip.squaredError(mean), 1.5 * once / kDraws);
}

TEST(Codec, ATokenDependsOnNeitherItsMicroBatchNorItsBucket) {
  for (const char *codec : {"int4", "int4(topk(0.5))"}) {
    Trip batch(codec, kWidth, 3), alone(codec, kWidth, 1, kLength - 3);
    int64_t start = 2 * kLength * kWidth;
    std::copy_n(&batch.sent()[start], alone.sent().size(), alone.sent().begin());
    alone.keys() = {batch.keys()[2]};
    std::vector<double> whole = batch.received(), part = alone.received();
    EXPECT_EQ(ArrayRef(whole).slice(start, part.size()), ArrayRef(part)) << codec;
  }
}

TEST(Codec, TheSenderKnowsItsError) {
  for (const char *codec : {"fp16", "int8", "int3", "topk(0.2)", "int4(topk(0.5))", "svd(0.5)",
                            "int4(svd(0.5))", "int3(svd(1))", "bf16(svd(1))"}) {
    Trip trip(codec, 64, 2, 16);
    double actual = trip.squaredError(trip.received());
    double tolerance = StringRef(codec).contains("(svd") ? 0.2 : 1e-3;
    EXPECT_NEAR(trip.run().at("error").reals[0], actual, tolerance * actual) << codec;
  }
}

TEST(Codec, DefinitionsAgreeWithKernels) {
  for (const char *codec : {"fp16", "bf16", "int8", "int4", "topk(0.2)", "int6(topk(0.5))"}) {
    Trip trip(codec, 67);
    std::fill_n(trip.sent().begin(), 130, 0);
    trip.sent().back() = 0x1p100;
    std::vector<double> expected = trip.received();
    decomposeAll(trip.graph, [](Operation *) { return false; });
    for (auto [i, y] : llvm::enumerate(trip.received()))
      ASSERT_NEAR(y, expected[i], i < 9 * 67 ? 1e-5 : 0x1p80) << codec << " at " << i;
  }
}

TEST(Codec, ZerosStayZeros) {
  for (const char *codec : {"int8", "int2", "topk(0.2)", "int4(topk(0.2))", "int4(svd(0.5))"}) {
    Trip trip(codec, 32);
    llvm::fill(trip.sent(), 0);
    EXPECT_EQ(trip.largestError(), 0) << codec;
  }
}

TEST(Codec, WhatIsNotFiniteStaysSo) {
  for (const char *codec : {"int4", "topk(0.1)"})
    for (double bad : {static_cast<double>(NAN), HUGE_VAL}) {
      Trip trip(codec);
      trip.sent()[5] = bad;
      EXPECT_FALSE(std::isfinite(trip.received()[5])) << codec;
      EXPECT_LT(trip.largestError(kWidth), 1) << codec;
    }
}

TEST(Codec, TopKKeepsEachTokensLargest) {
  Trip trip("topk(0.25)", 16, 1, 1);
  trip.sent() = {1, -9, 2, 3, 3, 0, 8, 3, 0, 0, -3, 1, 1, 1, 1, 1};
  EXPECT_EQ(trip.received(),
            (std::vector<double>{0, -9, 0, 3, 3, 0, 8, 0, 0, 0, 0, 0, 0, 0, 0, 0}));
}

TEST(Codec, HalfPrecisionMakesNoInfinity) {
  Trip trip("fp16");
  trip.sent()[0] = 1e30;
  trip.sent()[1] = -HUGE_VAL;
  EXPECT_EQ(trip.received()[0], 65504);
  EXPECT_EQ(trip.received()[1], -65504);
}

TEST(Codec, AnOutlierSpoilsOnlyItsBlock) {
  Trip trip("int8");
  trip.sent()[3] = 1000;
  EXPECT_GT(trip.largestError(), 0.5);
  EXPECT_LE(trip.largestError(32), 0.02);
}

TEST(Codec, SvdIsExactAtLowRankAndReportsNaN) {
  Trip trip("svd(0.1)");
  llvm::fill(trip.sent(), 0);
  EXPECT_EQ(trip.largestError(), 0);
  for (auto [i, x] : llvm::enumerate(trip.sent()))
    x = (1.0 + static_cast<int>(i / kWidth)) * (i % kWidth) / 1024;
  EXPECT_LE(trip.largestError(), 1e-6);
  trip.sent()[0] = NAN;
  EXPECT_FALSE(trip.interpreter.run(trip.graph, trip.inputs));
}

} // namespace
} // namespace neb
