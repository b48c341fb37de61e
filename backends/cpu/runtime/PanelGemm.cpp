// A BLAS copies all of `b` before it multiplies. When `b` is a weight and `a` a small micro-batch,
// that is a wait for main memory which nothing hides. Here one panel of `b` at a time is copied
// within the cache, and the next is fetched while that one is multiplied.
#include "backends/cpu/runtime/PanelGemm.h"

#include "backends/cpu/Units.h"
#include "backends/cpu/runtime/InstructionSets.h"

#include <algorithm>
#include <array>
#include <new>
#include <utility>

namespace neb::cpu {
namespace {

using namespace panels;

constexpr int64_t kMostPanelColumns = 2048, kFloatsPerCacheWay = 1024;

/// The cache lines that the next panel will be copied from.
class Lookahead {
public:
  void aimAt(Factor matrix, int64_t rows, int64_t columns) {
    if (matrix.columnStride != 1) {
      matrix = matrix.transposed();
      std::swap(rows, columns);
    }
    int64_t bytes = matrix.bytesOf(columns), perRow = divideUp(bytes, kLineBytes);
    rows = perRow == 0 ? 0 : std::min(rows, kMostLines / perRow);
    for (int64_t row = 0; row < rows; ++row)
      for (int64_t line = 0; line < perRow; ++line)
        lines[row * perRow + line] = matrix.from(row, 0).data + line * kLineBytes;
    taken = 0;
    count = rows * perRow;
    std::fill_n(lines.begin() + count, kMostPerTile, reinterpret_cast<std::byte *>(this));
  }

  /// Once all are taken, it gives one line that is already cached, over and over.
  const std::byte *const *take(int64_t wanted) {
    return &lines[std::exchange(taken, std::min(taken + wanted, count))];
  }

private:
  static constexpr int64_t kMostLines = 2 * kPanelFloats * sizeof(float) / kLineBytes;
  static constexpr int64_t kMostPerTile = kBlockDepth / kStepsPerFetch;

  std::array<const std::byte *, kMostLines + kMostPerTile> lines;
  int64_t count = 0;
  int64_t taken = 0;
};

struct Workspace {
  alignas(kLineBytes) float block[kBlockRows * kBlockPitch];
  alignas(kLineBytes) float panel[2 * kPanelFloats]; ///< Half is for a low-rank term.
  alignas(kLineBytes) float decoded[kPanelFloats];
  float rowScales[kBlockRows], columnScales[kMostPanelColumns];
  int32_t rowExcess[kBlockRows], columnExcess[kMostPanelColumns];
  Lookahead lookahead;
};
static_assert(sizeof(Workspace) <= kPanelWorkspaceBytes);

/// Runs the smallest kernel that covers the tile.
template <typename Isa, int Rows = Isa::kRows, int Vectors = Isa::kWidth / Isa::kLanes>
NEB_INLINE void runTile(const Tile &tile, int64_t rows) {
  if constexpr (Rows > 1 && Vectors * Isa::kLanes == Isa::kWidth)
    if (rows < Rows)
      return runTile<Isa, Rows - 1, Vectors>(tile, rows);
  if constexpr (Vectors > 1)
    if (tile.columns <= Vectors / 2 * Isa::kLanes)
      return runTile<Isa, Rows, Vectors / 2>(tile, rows);
  Isa::template tile<Rows, Vectors>(tile);
}

/// The floats, or the words of two integers, that a row of `a` takes.
template <typename Isa>
int64_t stepsOf(const Product &p) {
  return Isa::kHasIntegers ? wordsFor(p.k) : p.k;
}

/// A panel is b[k, span], packed as strips [k, kWidth]. A tile is a[kRows, k] times a strip.
template <typename Isa>
int64_t spanOf(const Product &p) {
  int64_t unit = p.b.isPacked() ? std::max(Isa::kWidth, kBlockValues) : Isa::kWidth;
  int64_t steps = std::max(stepsOf<Isa>(p), p.lowRank.k);
  return std::min({kPanelFloats / (unit * steps) * unit, kMostPanelColumns, p.n});
}

template <typename Isa>
Matrix packBlock(const Product &p, bool isReadOnce, Workspace &space) {
  // Rows of floats repay a copy only if they are read often, and crowd the same sets of the cache.
  bool isCrowded = !isReadOnce && p.a.rowStride % kFloatsPerCacheWay == 0;
  if constexpr (Isa::kHasIntegers)
    Isa::round(p, space.block, space.rowScales);
  else if (!isCrowded && p.a.isF32() && p.a.columnStride == 1)
    return {reinterpret_cast<float *>(const_cast<std::byte *>(p.a.data)), p.a.rowStride, 1};
  else
    Isa::block(p.a, p.m, p.k, space.block);
  if constexpr (Isa::kTradesProducts)
    Isa::rowExcess(space.block, p.m, stepsOf<Isa>(p), space.rowExcess);
  return {space.block, kBlockPitch, 1};
}

/// `p` has one block of `a`, which lies in `block`, and one panel of `b`. So has `next`.
template <typename Isa>
void multiplyPanel(const Product &p, Matrix block, const Product &next, Workspace &space) {
  int64_t steps = stepsOf<Isa>(p);
  auto stripAt = [&](int64_t column) { return space.panel + column * (steps + p.lowRank.k); };
  Factor b = p.b;
  if constexpr (Isa::kHasIntegers)
    b = Isa::recode(p, space.decoded, space.columnScales);
  else if (!b.isF32() && !b.isBf16())
    b = Isa::decode(p, space.decoded);
  for (int64_t column = 0; column < p.n; column += Isa::kWidth) {
    Isa::strip(b.from(0, column), steps, p.n - column, stripAt(column));
    if constexpr (Isa::kTradesProducts)
      Isa::columnExcess(stripAt(column), steps, space.columnExcess + column);
    if (p.lowRank.k > 0)
      Isa::strip(p.lowRank.b.from(0, column), p.lowRank.k, p.n - column,
                 stripAt(column) + steps * Isa::kWidth);
  }
  space.lookahead.aimAt(next.b, next.k, next.n);

  for (int64_t row = 0; row < p.m; row += Isa::kRows)
    for (int64_t column = 0; column < p.n; column += Isa::kWidth)
      runTile<Isa>({.a = block.from(row, 0).data,
                    .aPitch = block.rowStride,
                    .b = stripAt(column),
                    .depth = steps,
                    .lowRank = {p.lowRank.k, p.lowRank.a.from(row, 0)},
                    .rowScales = space.rowScales + row,
                    .columnScales = space.columnScales + column,
                    .rowExcess = space.rowExcess + row,
                    .columnExcess = space.columnExcess + column,
                    .c = p.c.from(row, column).data,
                    .cPitch = p.c.rowStride,
                    .columns = p.n - column,
                    .alpha = p.alpha,
                    .adds = p.adds,
                    .fetches = space.lookahead.take(steps / kStepsPerFetch)},
                   p.m - row);
}

/// The size of the fewest equal parts, in whole units.
int64_t evenShare(int64_t size, int64_t most, int64_t unit) {
  return roundUp(divideUp(size, divideUp(size, most)), unit);
}

/// Where a panel starts. They run through the columns, the products, the depth and the rows.
struct Position {
  int64_t row = 0, step = 0;
  size_t product = 0;
  int64_t column = 0;
};

template <typename Isa>
void multiply(std::span<const Product> all, Workspace &space) {
  static_assert(kBlockDepth * Isa::kWidth <= kPanelFloats && kBlockRows % Isa::kRows == 0);
  const Product &first = all.front();
  int64_t height = evenShare(first.m, kBlockRows, Isa::kRows);
  int64_t depth = evenShare(first.k, kBlockDepth, first.b.isPacked() ? kBlockValues : 8);
  auto panelAt = [&](Position at) {
    const Product &whole = all[at.product];
    Product p =
        whole.part(at.row, std::min(height, whole.m - at.row), at.column, whole.n - at.column);
    p.k = std::min(depth, whole.k - at.step);
    p.a = p.a.from(0, at.step);
    p.b = p.b.from(at.step, 0);
    p.adds |= at.step > 0;
    p.lowRank.k *= at.step == 0;
    p.n = spanOf<Isa>(p);
    return p;
  };
  auto after = [&](Position at, const Product &panel) -> Position {
    if (at.column + panel.n < all[at.product].n)
      return {at.row, at.step, at.product, at.column + panel.n};
    if (at.product + 1 < all.size())
      return {at.row, at.step, at.product + 1};
    return at.step + depth < first.k ? Position{at.row, at.step + depth}
                                     : Position{at.row + height};
  };

  bool isReadOnce = std::ranges::all_of(all, [](const Product &p) { return p.n <= Isa::kWidth; });
  Matrix block = {};
  Product panel = panelAt({});
  for (Position at; at.row < first.m;) {
    if (at.product == 0 && at.column == 0)
      block = packBlock<Isa>(panel, isReadOnce, space);
    at = after(at, panel);
    Product next = at.row < first.m ? panelAt(at) : panel.part(0, 0, 0, 0);
    multiplyPanel<Isa>(panel, block, next, space);
    panel = next;
  }
}

using Multiply = void (*)(std::span<const Product>, Workspace &);

Multiply choose([[maybe_unused]] int lanes, bool inIntegers) {
#if defined(__x86_64__)
  if (lanes == Avx512::kLanes && inIntegers)
    return __builtin_cpu_supports("avx512vnni") ? multiply<Avx512Vnni> : multiply<Avx512Integers>;
  if (lanes == Avx512::kLanes)
    return multiply<Avx512>;
  if (lanes == Avx2::kLanes && inIntegers)
    return __builtin_cpu_supports("avxvnni") ? multiply<Avx2Vnni> : multiply<Avx2Integers>;
  if (lanes == Avx2::kLanes)
    return multiply<Avx2>;
#endif
  return inIntegers ? multiply<BaselineIntegers> : multiply<Baseline>;
}

} // namespace

void multiplyByPanels(std::span<const Product> products, int lanes, std::byte *workspace) {
  choose(lanes, products.front().inIntegers)(products, *new (workspace) Workspace);
}

} // namespace neb::cpu
