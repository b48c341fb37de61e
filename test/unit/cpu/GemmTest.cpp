// Each way to multiply, against the definition. Elements are small integers, so results are exact.
#include "backends/cpu/runtime/Gemm.h"
#include "backends/cpu/Target.h"
#include "backends/cpu/runtime/Memory.h"
#include "backends/cpu/runtime/PanelGemm.h"
#include "support/Elements.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <functional>
#include <optional>
#include <random>

namespace neb::cpu {
namespace {

/// A matrix with gaps between its lines, which also hold numbers.
struct Stored {
  Stored(std::mt19937 &random, int64_t rows, int64_t columns, bool byRows) {
    int64_t pitch = (byRows ? columns : rows) + random() % 3;
    values.resize(pitch * (byRows ? rows : columns));
    for (float &value : values)
      value = static_cast<float>(random() % 7) - 3;
    halves.resize(2 * values.size());
    convertElements(DType::F32, std::as_bytes(std::span(values)), DType::BF16, halves);
    // As in a compiled program, an axis of size one has stride zero.
    matrix = {values.data(), (rows > 1) * (byRows ? pitch : 1),
              (columns > 1) * (byRows ? 1 : pitch)};
  }

  Factor as(bool isBf16) const {
    return isBf16 ? Factor(halves.data(), matrix.rowStride, matrix.columnStride, Encoding::Bf16)
                  : matrix;
  }

  std::vector<float> values;
  std::vector<std::byte> halves;
  Matrix matrix{};
};

/// What a way to multiply can take.
struct Forms {
  bool scaled = true;
  bool transposedResult = false;
  std::optional<bool> isBf16; ///< If set, of both factors.
};

void checkRandomProducts(Forms forms, const std::function<bool(const Product &)> &multiply) {
  // Each spans several blocks or panels along one side, or is large along all.
  std::vector<std::array<int64_t, 3>> sizes = {
      {530, 9, 5}, {7, 300, 250}, {13, 70, 600}, {130, 131, 133}, {300, 3, 270}};
  std::mt19937 random(0); // NOLINT(bugprone-random-generator-seed): the test must repeat.
  auto side = [&]() -> int64_t { return 1 + random() % (random() % 3 == 0 ? 3 : 70); };
  while (sizes.size() < 150)
    sizes.push_back({side(), side(), side()});

  for (auto [m, n, k] : sizes) {
    SCOPED_TRACE(fmt::format("{}x{}x{}", m, n, k));
    auto coin = [&] { return random() % 2 == 0; };
    Stored a(random, m, k, coin()), b(random, k, n, coin());
    Stored c(random, m, n, !forms.transposedResult || coin());
    Product product = {m,
                       n,
                       k,
                       a.as(forms.isBf16.value_or(coin())),
                       b.as(forms.isBf16.value_or(coin())),
                       c.matrix,
                       forms.scaled && coin() ? 0.5F : 1,
                       coin()};
    std::vector<float> expected = c.values;
    for (int64_t row = 0; row < m; ++row)
      for (int64_t column = 0; column < n; ++column) {
        const float *left = a.matrix.from(row, 0).data, *right = b.matrix.from(0, column).data;
        float sum = 0, &old = *c.matrix.from(row, column).data;
        for (int64_t i = 0; i < k; ++i)
          sum += left[i * a.matrix.columnStride] * right[i * b.matrix.rowStride];
        expected[&old - c.values.data()] = product.alpha * sum + (product.adds ? old : 0);
        old = product.adds ? old : NAN;
      }
    ASSERT_TRUE(multiply(product));
    ASSERT_EQ(c.values, expected);
  }
}

TEST(Gemm, PanelsMultiplyWithEachInstructionSet) {
  auto workspace = allocatePages(kPanelWorkspaceBytes).value();
  for (const Target &target : knownTargets()) {
    SCOPED_TRACE(target.name);
    if (target.runsHere)
      checkRandomProducts({}, [&](const Product &product) {
        multiplyByPanels({&product, 1}, target.lanes, workspace->address());
        return true;
      });
  }
}

/// A weight as it is held, and the floats that it stands for.
struct Held {
  Held(std::mt19937 &random, Encoding encoding, int64_t count) : values(count) {
    for (float &value : values)
      value = std::normal_distribution<float>()(random) * (random() % 50 ? 1 : 1e-5F);
    auto floats = std::as_writable_bytes(std::span(values));
    if (encoding == Encoding::F16) {
      bytes.resize(2 * count);
      convertElements(DType::F32, floats, DType::F16, bytes);
      convertElements(DType::F16, bytes, DType::F32, floats);
      return;
    }
    int bits = encoding == Encoding::Packed8 ? 8 : 4;
    bytes.resize(packedBytes(count, bits));
    EXPECT_TRUE(packBlocks(values, bits, bytes));
    for (int64_t at = 0; at < count; at += kBlockValues)
      (bits == 8 ? unpackBlock<8> : unpackBlock<4>)(&bytes[packedBytes(at, bits)], &values[at]);
  }

  std::vector<float> values;
  std::vector<std::byte> bytes;
};

TEST(Gemm, AHeldWeightGivesTheProductOfItsValues) {
  auto workspace = allocatePages(kPanelWorkspaceBytes).value();
  std::mt19937 random(0); // NOLINT(bugprone-random-generator-seed): the test must repeat.
  for (int round = 0; round < 36; ++round) {
    Encoding encoding = std::array{Encoding::F16, Encoding::Packed8, Encoding::Packed4}[round % 3];
    bool byRows = round % 2 == 0;
    int64_t m = 1 + random() % 40, lines = 2 + random() % 400;
    int64_t length = kBlockValues * (1 + random() % 20);
    int64_t k = byRows ? lines : length, n = byRows ? length : lines;
    SCOPED_TRACE(fmt::format("round {}: {}x{}x{}", round, m, n, k));
    Stored a(random, m, k, true);
    Held held(random, encoding, k * n);
    Matrix wide = {held.values.data(), byRows ? n : 1, byRows ? 1 : k};
    Factor b(held.bytes.data(), wide.rowStride, wide.columnStride, encoding);
    std::vector<float> found(m * n), expected(m * n);
    for (const Target &target : knownTargets()) {
      if (!target.runsHere)
        continue;
      Gemm gemm(target.lanes, workspace->address());
      ASSERT_TRUE(gemm({m, n, k, a.matrix, b, {found.data(), n, 1}}));
      ASSERT_TRUE(gemm({m, n, k, a.matrix, wide, {expected.data(), n, 1}}));
      for (size_t i = 0; i < found.size(); ++i)
        ASSERT_NEAR(found[i], expected[i], 2e-4) << target.name << " at " << i;
    }
  }
}

/// The largest error of a row, as a share of that row's length.
double worstRowError(std::span<const float> found, std::span<const float> expected, int64_t n) {
  double worst = 0;
  for (size_t first = 0; first < found.size(); first += n) {
    double errors = 0, squares = 0;
    for (size_t i = first; i < first + n; ++i) {
      errors += std::pow(found[i] - expected[i], 2);
      squares += std::pow(expected[i], 2);
    }
    worst = std::isnan(errors) ? INFINITY : std::max(worst, std::sqrt(errors / squares));
  }
  return worst;
}

TEST(Gemm, IntegersKeepEachRowsDigitsBesideOutliers) {
  auto workspace = allocatePages(kPanelWorkspaceBytes).value();
  std::mt19937 random(0); // NOLINT(bugprone-random-generator-seed): the test must repeat.
  for (int round = 0; round < 24; ++round) {
    Encoding encoding = round % 4 < 2 ? Encoding::Packed8 : Encoding::Packed4;
    bool byRows = round % 2 == 0;
    int64_t m = round < 4 ? 270 : 1 + random() % 20, lines = 20 + random() % 700;
    int64_t length = kBlockValues * (1 + random() % 24);
    int64_t k = byRows ? lines : length, n = byRows ? length : lines;
    SCOPED_TRACE(fmt::format("round {}: {}x{}x{}", round, m, n, k));
    std::vector<float> a(m * k), found(m * n), expected(m * n);
    for (int64_t i = 0; i < m * k; ++i)
      a[i] = std::normal_distribution<float>()(random) * (i % k == 7 ? 300 : 1) *
             std::pow(1e-5F, float(i / k % 4) - 1);
    Held held(random, encoding, k * n);
    Factor b(held.bytes.data(), byRows ? n : 1, byRows ? 1 : k, encoding);
    Product product = {m, n, k, Matrix{a.data(), k, 1}, b, {expected.data(), n, 1}};
    multiplyByPanels({&product, 1}, findTarget("")->lanes, workspace->address());
    product.c.data = found.data();
    product.inIntegers = true;
    for (const Target &target : knownTargets())
      if (target.runsHere) {
        multiplyByPanels({&product, 1}, target.lanes, workspace->address());
        EXPECT_LT(worstRowError(found, expected, n), 5e-3) << target.name;
        EXPECT_NE(found, expected);
      }
  }
}

TEST(Gemm, IntegersNeitherOverflowNorHideWhatIsNotFinite) {
  auto workspace = allocatePages(kPanelWorkspaceBytes).value();
  constexpr int64_t kSide = 1152;
  std::vector<float> a(4 * kSide, -3), weight(kSide * kSide, 2), c(a.size());
  a[kSide + 5] = NAN;
  a[2 * kSide + 5] = INFINITY;
  std::fill_n(&a[3 * kSide], kSide, 0);
  std::vector<std::byte> packed(packedBytes(kSide * kSide, 4));
  ASSERT_TRUE(packBlocks(weight, 4, packed));
  Factor b(packed.data(), kSide, 1, Encoding::Packed4);
  for (const Target &target : knownTargets())
    for (Factor either : {b, b.transposed()}) {
      if (!target.runsHere)
        continue;
      Product product = {4, kSide, kSide, Matrix{a.data(), kSide, 1}, either, {c.data(), kSide, 1}};
      product.inIntegers = true;
      multiplyByPanels({&product, 1}, target.lanes, workspace->address());
      EXPECT_NEAR(c[0], -6 * kSide, 0.06 * kSide);
      EXPECT_FALSE(std::isfinite(c[kSide]) || std::isfinite(c[2 * kSide]));
      EXPECT_EQ(c[3 * kSide], 0);
    }
}

/// The gradient of logits sums to zero, so what all of a head's rows share must cancel.
TEST(Gemm, IntegersKeepTheSmallProbabilitiesBesideALabel) {
  auto workspace = allocatePages(kPanelWorkspaceBytes).value();
  constexpr int64_t kClasses = 512, kWidth = 32;
  std::vector<float> gradient(kClasses, 2e-4F), head(kClasses * kWidth, 1), c(kWidth);
  gradient[3] = -1;
  std::vector<std::byte> packed(packedBytes(std::ssize(head), 8));
  ASSERT_TRUE(packBlocks(head, 8, packed));
  Product product = {1,
                     kWidth,
                     kClasses,
                     Matrix{gradient.data(), kClasses, 1},
                     {packed.data(), kWidth, 1, Encoding::Packed8},
                     {c.data(), kWidth, 1}};
  product.inIntegers = product.keepsSums = true;
  for (const Target &target : knownTargets())
    if (target.runsHere) {
      multiplyByPanels({&product, 1}, target.lanes, workspace->address());
      EXPECT_NEAR(c[0], (kClasses - 1) * 2e-4 - 1, 1e-2) << target.name;
    }
}

TEST(Gemm, JoinedProductsAddTheirLowRankTerms) {
  auto workspace = allocatePages(kPanelWorkspaceBytes).value();
  std::mt19937 random(0); // NOLINT(bugprone-random-generator-seed): the test must repeat.
  for (const Target &target : knownTargets())
    for (int round = 0; target.runsHere && round < 12; ++round) {
      Gemm gemm(target.lanes, workspace->address());
      int64_t m = 1 + random() % 280, k = 1 + random() % 600;
      Stored a(random, m, k, random() % 2);
      std::deque<Stored> kept;
      std::vector<Product> products;
      std::vector<std::pair<Stored *, std::vector<float>>> results;
      for (int64_t rank : {0, 1 + int(random() % 8), 64}) {
        int64_t n = 1 + random() % 150;
        auto draw = [&](int64_t rows, int64_t columns, bool byRows) {
          return kept.emplace_back(random, rows, columns, byRows).matrix;
        };
        Product p = {m, n, k, a.matrix, draw(k, n, random() % 2), draw(m, n, true), 1, rank == 0};
        Stored &c = kept.back();
        std::vector<float> before = c.values;
        ASSERT_TRUE(gemm(p));
        if (rank > 0) {
          p.lowRank = {rank, draw(m, rank, true), draw(rank, n, random() % 2)};
          ASSERT_TRUE(gemm({m, n, rank, p.lowRank.a, p.lowRank.b, p.c, 1, true}));
        }
        results.emplace_back(&c, c.values);
        std::ranges::copy(before, c.values.begin());
        products.push_back(p);
      }
      ASSERT_TRUE(gemm.multiply(products));
      for (const auto &[c, expected] : results)
        ASSERT_EQ(c->values, expected) << target.name << " in round " << round;
    }
}

TEST(Gemm, EqualRowsCanBeHeldToEqualBits) {
  auto workspace = allocatePages(kPanelWorkspaceBytes).value();
  std::mt19937 random(0); // NOLINT(bugprone-random-generator-seed): the test must repeat.
  constexpr int64_t kRows = 601, kSide = 261;
  std::vector<float> a(kRows * kSide), b(kSide * kSide), c(a.size());
  std::ranges::generate(b, [&] { return std::normal_distribution<float>()(random); });
  for (size_t i = 0; i < a.size(); ++i)
    a[i] = b[i % kSide];
  for (const Target &target : knownTargets()) {
    if (!target.runsHere)
      continue;
    Gemm gemm(target.lanes, workspace->address());
    gemm.treatsRowsAlike = true;
    ASSERT_TRUE(gemm({kRows,
                      kSide,
                      kSide,
                      Matrix{a.data(), kSide, 1},
                      Matrix{b.data(), kSide, 1},
                      {c.data(), kSide, 1}}));
    EXPECT_TRUE(std::equal(c.begin() + kSide, c.end(), c.begin())) << target.name;
  }
}

TEST(Gemm, OneDnnMultiplies) { checkRandomProducts({.isBf16 = false}, multiplyByOneDnn); }

/// oneDNN may have no fast primitive for an odd shape, but must have one for most.
void checkPrimitives(bool isBf16) {
  auto workspace = allocatePages(kPanelWorkspaceBytes).value();
  Primitives primitives;
  int balance = 0;
  checkRandomProducts({.scaled = false, .isBf16 = isBf16}, [&](const Product &product) {
    bool done = primitives.multiply(product);
    if (!done)
      multiplyByPanels({&product, 1}, findTarget("")->lanes, workspace->address());
    balance += done ? 1 : -1;
    return true;
  });
  EXPECT_GT(balance, 0);
}

TEST(Gemm, PrimitivesMultiplyF32) {
#if !defined(__x86_64__)
  GTEST_SKIP() << "primitives are used only on x86";
#endif
  checkPrimitives(/*isBf16=*/false);
}

TEST(Gemm, PrimitivesMultiplyBf16) {
  if (!hasBf16Instructions())
    GTEST_SKIP() << "this processor has no bf16 instructions";
  checkPrimitives(/*isBf16=*/true);
}

TEST(Gemm, TakesEveryForm) {
  auto workspace = allocatePages(kPanelWorkspaceBytes).value();
  for (const Target &target : knownTargets())
    if (target.runsHere) {
      Gemm gemm(target.lanes, workspace->address());
      checkRandomProducts({.transposedResult = true}, std::ref(gemm));
    }
}

} // namespace
} // namespace neb::cpu
