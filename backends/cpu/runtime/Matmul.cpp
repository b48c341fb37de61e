// A matrix product, or several with one left-hand side, cut into a tile for each thread.
#include "backends/cpu/runtime/Steps.h"

#include <algorithm>
#include <cstring>

namespace neb::cpu {
namespace {

/// Into how many parts the rows and the columns are cut.
struct Tiling {
  int64_t down;
  int64_t across;
};

/// Each tile packs its own copy of the panels that it reads, so the best tiles are few and near
/// to square. Their columns come in whole units. A row takes `rowCost` times as long to pack.
Tiling chooseTiling(int64_t m, int64_t n, int64_t k, int64_t wanted, int64_t unit,
                    int64_t rowCost) {
  constexpr int64_t kLeastTileWork = 1 << 18;
  wanted = std::clamp<int64_t>(m * n * k / kLeastTileWork, 1, wanted);
  auto sides = [&](Tiling tiling) {
    return rowCost * divideUp(m, tiling.down) + roundUp(divideUp(n, tiling.across), unit);
  };
  Tiling best = {wanted, 1};
  for (int64_t across = 2; across <= wanted; ++across)
    if (Tiling tiling = {wanted / across, across};
        wanted % across == 0 && sides(tiling) < sides(best))
      best = tiling;
  return best;
}

/// `part` is `first`, or one that is joined to it.
Product productOf(const Frame &frame, const format::Matmul &first, const format::Matmul &part,
                  int64_t index) {
  Product product = {.m = first.m(),
                     .n = part.n(),
                     .k = first.k(),
                     .a = frame.factor(first.lhs(), first.batch(), index),
                     .b = frame.factor(part.rhs(), first.batch(), index),
                     .c = frame.matrix(part.result(), first.batch(), index),
                     .adds = part.accumulate(),
                     .inIntegers = first.in_integers()};
  // Only a head has such a tail, and only its input's gradient sums over the classes.
  product.keepsSums = first.zero_tail() == format::Matmul::ROWS && first.k() > part.n();
  if (part.rank() > 0)
    product.lowRank = {part.rank(), frame.matrix(part.low_rank_lhs(), first.batch(), index),
                       frame.matrix(part.low_rank_rhs(), first.batch(), index)};
  return product;
}

/// `Bits` is an unsigned integer as wide as the elements. Zeros of both signs count.
template <typename Bits>
bool areZeros(const std::byte *elements, int64_t count) {
  Bits any = 0;
  for (int64_t i = 0; i < count; ++i) {
    Bits bits = 0;
    std::memcpy(&bits, elements + i * sizeof bits, sizeof bits);
    any |= bits;
  }
  return static_cast<Bits>(any << 1) == 0;
}

/// A number of rows after which `matrix` has only zeros. It is at least one, and comes in few
/// sizes, since each may need a primitive of its own.
int64_t countLeadingRows(Factor matrix, int64_t rows, int64_t columns) {
  auto isZero = matrix.isBf16() ? areZeros<uint16_t> : areZeros<uint32_t>;
  int64_t count = rows;
  while (matrix.columnStride == 1 && count > 1 && isZero(matrix.from(count - 1, 0).data, columns))
    --count;
  return count == 1 ? 1 : std::min(roundUp(count, kWidestVector), rows);
}

} // namespace

Status runMatmul(const Frame &frame, const format::Matmul &matmul) {
  const Product first = productOf(frame, matmul, matmul, 0);
  int64_t m = first.m, n = first.n, k = first.k;
  // In c[m, n] = a[m, k] b[k, n], zero rows of `a` give zero rows, and zero columns add nothing.
  if (matmul.zero_tail() == format::Matmul::ROWS)
    m = countLeadingRows(first.a, m, k);
  else if (matmul.zero_tail() == format::Matmul::COLUMNS)
    k = countLeadingRows(first.a.transposed(), k, m);
  if (!first.adds)
    frame.pool.forEach(first.m - m, [&](int64_t row, int) {
      std::fill_n(first.c.from(m + row, 0).data, n, 0.0F);
    });

  int64_t matrices = product(matmul.batch());
  int64_t unit = first.b.isPacked() ? kBlockValues : kWidestVector;
  for (const format::Matmul &part : matmul.joined())
    n += part.n();
  Tiling tiling = chooseTiling(m, n, k, divideUp(frame.pool.size(), matrices),
                               unit * (1 + matmul.joined_size()), first.inIntegers ? 2 : 1);
  int64_t tiles = tiling.down * tiling.across, height = divideUp(m, tiling.down);
  return forEachProduct(frame.pool, matrices * tiles, [&](int64_t task, int thread) {
    std::vector<Product> &parts = frame.threads[thread].products;
    parts.clear();
    auto add = [&](const format::Matmul &part) {
      int64_t width = roundUp(divideUp(part.n(), tiling.across), unit);
      int64_t row = task % tiles / tiling.across * height, column = task % tiling.across * width;
      if (row >= m || column >= part.n())
        return;
      parts.push_back(
          productOf(frame, matmul, part, task / tiles)
              .part(row, std::min(height, m - row), column, std::min(width, part.n() - column)));
      parts.back().k = k;
    };
    add(matmul);
    std::ranges::for_each(matmul.joined(), add);
    return parts.empty() || frame.threads[thread].gemm->multiply(parts);
  });
}

} // namespace neb::cpu
