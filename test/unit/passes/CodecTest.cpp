#include "ir/Decompose.h"
#include "passes/compress/Channel.h"
#include "test/unit/passes/Workbench.h"

#include <cmath>

using namespace mlir;

namespace neb {
namespace {

constexpr int64_t kLength = 10, kWidth = 64;

/// One tensor's trip through a codec.
struct Trip : Workbench {
  explicit Trip(StringRef codec, int64_t width = kWidth) : Workbench(GraphMode::Train, 1) {
    auto type = RankedTensorType::get({1, kLength, width}, ops.getF32Type());
    Value sent = input(InputRole::Data, "x", draw(type, -1, 1));
    auto send = [&](Value part) {
      bytes += bytesOf(part);
      return part;
    };
    b.create<OutputOp>("y", buildCodec(*Codec::parse(codec), sent, {{b}, {b}, send}).restored);
  }

  std::vector<double> &sent() { return inputs.at("x").reals; }
  std::vector<double> received() { return run().at("y").reals; }

  double largestError(size_t from = 0) {
    double largest = 0;
    std::vector<double> restored = received();
    for (auto [x, y] : llvm::drop_begin(llvm::zip(sent(), restored), from))
      largest = std::isfinite(y) ? std::max(largest, std::abs(x - y)) : HUGE_VAL;
    return largest;
  }

  int64_t bytes = 0;
};

TEST(Codec, TextRoundTrips) {
  for (const char *text : {"none", "auto", "fp16", "int8", "svd(0.6)", "fp16(svd(0.25))"})
    EXPECT_EQ(Codec::parse(text)->str(), text);
  for (const char *text : {"", "fp61", "svd", "svd(0)", "svd(1.5)", "svd(0.5", "int8(fp16)",
                           "svd(fp16)", "fp16(auto)", "svd(nan)"})
    EXPECT_FALSE(Codec::parse(text)) << text;
}

TEST(Codec, SendsTheStatedBytes) {
  EXPECT_EQ(Trip("fp16").bytes, kLength * kWidth * 2);
  EXPECT_EQ(Trip("int8").bytes, kLength * (kWidth + 2 * 2));
  EXPECT_EQ(Trip("svd(0.6)").bytes, 6 * (kLength + kWidth + 1) * 4);
}

TEST(Codec, ErrorIsWithinHalfAStep) {
  EXPECT_LE(Trip("fp16").largestError(), 0x1p-12);
  EXPECT_LE(Trip("bf16").largestError(), 0x1p-9);
  EXPECT_LE(Trip("svd(1)").largestError(), 1e-6);
  for (int64_t width : {17, 64, 67})
    EXPECT_LE(Trip("int8", width).largestError(), 0.51 / 127) << width;
}

TEST(Codec, DefinitionsAgreeWithKernels) {
  for (const char *codec : {"fp16", "bf16", "int8"}) {
    Trip trip(codec, 67);
    std::fill_n(trip.sent().begin(), 67, 0);
    trip.sent().back() = 0x1p100;
    std::vector<double> expected = trip.received();
    decomposeAll(trip.graph, [](Operation *) { return false; });
    EXPECT_EQ(trip.received(), expected) << codec;
  }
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
  EXPECT_LE(trip.largestError(32), 0.51 / 127);
}

TEST(Codec, SvdIsExactAtLowRankAndReportsNaN) {
  Trip trip("svd(0.1)");
  llvm::fill(trip.sent(), 0);
  EXPECT_EQ(trip.largestError(), 0);
  for (auto [i, x] : llvm::enumerate(trip.sent()))
    x = (1.0 + static_cast<int>(i / kWidth)) * (i % kWidth) / 512;
  EXPECT_LE(trip.largestError(), 1e-6);
  trip.sent()[0] = NAN;
  EXPECT_FALSE(trip.interpreter.run(trip.graph, trip.inputs));
}

} // namespace
} // namespace neb
