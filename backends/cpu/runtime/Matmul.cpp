// A matrix product, cut into a tile for each thread.
#include "backends/cpu/runtime/Steps.h"

#include <algorithm>
#include <cstring>

namespace neb::cpu {
namespace {

struct Tiling {
  int64_t rows;
  int64_t columns;
};

/// Each tile packs its own copy of the panels that it reads, so the best tiles are few and near
/// to square. Their columns come in whole units.
Tiling chooseTiling(int64_t m, int64_t n, int64_t k, int64_t wanted, int64_t unit) {
  constexpr int64_t kLeastTileWork = 1 << 18;
  wanted = std::clamp<int64_t>(m * n * k / kLeastTileWork, 1, wanted);
  Tiling best = {m, n};
  for (int64_t across = 1; across <= wanted; ++across) {
    if (wanted % across != 0)
      continue;
    Tiling tiling = {divideUp(m, wanted / across), roundUp(divideUp(n, across), unit)};
    if (tiling.rows + tiling.columns < best.rows + best.columns)
      best = tiling;
  }
  return best;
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
  auto productAt = [&](int64_t index) {
    return Product{.m = matmul.m(),
                   .n = matmul.n(),
                   .k = matmul.k(),
                   .a = frame.factor(matmul.lhs(), matmul.batch(), index),
                   .b = frame.factor(matmul.rhs(), matmul.batch(), index),
                   .c = frame.matrix(matmul.result(), matmul.batch(), index),
                   .adds = matmul.accumulate()};
  };
  const Product first = productAt(0);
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
  Tiling tiling = chooseTiling(m, n, k, divideUp(frame.pool.size(), matrices),
                               first.b.isPacked() ? kBlockValues : kWidestVector);
  int64_t across = divideUp(n, tiling.columns), tiles = divideUp(m, tiling.rows) * across;
  return forEachProduct(frame.pool, matrices * tiles, [&](int64_t task, int thread) {
    int64_t row = task % tiles / across * tiling.rows, column = task % across * tiling.columns;
    Product whole = productAt(task / tiles);
    return (*frame.threads[thread].gemm)(
        {std::min(tiling.rows, m - row), std::min(tiling.columns, n - column), k,
         whole.a.from(row, 0), whole.b.from(0, column), whole.c.from(row, column), 1, whole.adds});
  });
}

} // namespace neb::cpu
