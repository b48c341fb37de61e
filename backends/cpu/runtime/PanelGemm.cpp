// A BLAS copies all of `b` before it multiplies. When `b` is a weight and `a` a small micro-batch,
// that is a wait for main memory which nothing hides. Here one panel of `b` at a time is copied
// within the cache, and the next is fetched while that one is multiplied.
#include "backends/cpu/runtime/PanelGemm.h"

#include "backends/cpu/Units.h"
#include "backends/cpu/runtime/Decode.h"

#include <algorithm>
#include <array>
#include <new>
#include <utility>

namespace neb::cpu {
namespace {

using namespace panels;

/// An instruction set's vectors, its widest tile, and the inner loops compiled for it.
#define NEB_INSTRUCTION_SET(Name, lanes, width, ...)                                               \
  struct Name {                                                                                    \
    static constexpr int64_t kLanes = (lanes), kWidth = (width);                                   \
    [[__VA_ARGS__]] static void block(Factor a, int64_t rows, int64_t depth, float *target) {      \
      packMatrix(a, rows, depth, target, kBlockPitch);                                             \
    }                                                                                              \
    [[__VA_ARGS__]] static void strip(Factor b, int64_t depth, int64_t columns, float *target) {   \
      packStrip<kWidth>(b, depth, columns, target);                                                \
    }                                                                                              \
    [[__VA_ARGS__]] static Factor decode(const Product &p, float *target) {                        \
      return decodeMatrix(p.b, p.k, p.n, p.a.isBf16(), target);                                    \
    }                                                                                              \
    template <int Rows, int Vectors>                                                               \
    [[__VA_ARGS__]] static void tile(const Tile &tile) {                                           \
      multiplyTile<kLanes, kWidth, Rows, Vectors>(tile);                                           \
    }                                                                                              \
  }

NEB_INSTRUCTION_SET(Baseline, 4, 8, gnu::noinline);
#if defined(__x86_64__)
NEB_INSTRUCTION_SET(Avx2, 8, 16, gnu::target("avx2,fma"));
NEB_INSTRUCTION_SET(Avx512, 16, 64, gnu::target("avx512f,fma"));
#endif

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
  alignas(kLineBytes) float panel[kPanelFloats];
  alignas(kLineBytes) float decoded[kPanelFloats];
  Lookahead lookahead;
};
static_assert(sizeof(Workspace) <= kPanelWorkspaceBytes);

/// Runs the smallest kernel that covers the tile.
template <typename Isa, int Rows = kTileRows, int Vectors = Isa::kWidth / Isa::kLanes>
NEB_INLINE void runTile(const Tile &tile, int64_t rows) {
  if constexpr (Rows > 1 && Vectors * Isa::kLanes == Isa::kWidth)
    if (rows < Rows)
      return runTile<Isa, Rows - 1, Vectors>(tile, rows);
  if constexpr (Vectors > 1)
    if (tile.columns <= Vectors / 2 * Isa::kLanes)
      return runTile<Isa, Rows, Vectors / 2>(tile, rows);
  Isa::template tile<Rows, Vectors>(tile);
}

/// Multiplies one block of `a`. The next block will take `nextDepth` further rows of `b`.
template <typename Isa>
void multiplyBlock(const Product &p, int64_t nextDepth, Workspace &space) {
  // A block that is read only once, as by LoRA's narrow factors, does not repay a copy.
  const auto *a = reinterpret_cast<const float *>(p.a.data);
  int64_t aPitch = p.a.rowStride;
  if (p.n > Isa::kLanes || p.a.isBf16() || p.a.columnStride != 1) {
    Isa::block(p.a, p.m, p.k, space.block);
    a = space.block;
    aPitch = kBlockPitch;
  }

  // A panel is b[k, span], packed as strips [k, kWidth]. A tile is a[kTileRows, k] times a strip.
  int64_t unit = p.b.isPacked() ? std::max(Isa::kWidth, kBlockValues) : Isa::kWidth;
  int64_t span = kPanelFloats / (unit * p.k) * unit;
  for (int64_t first = 0; first < p.n; first += span) {
    int64_t end = std::min(first + span, p.n);
    auto stripAt = [&](int64_t column) { return space.panel + (column - first) * p.k; };
    Factor b = p.b.from(0, first);
    if (!b.isF32() && !b.isBf16())
      b = Isa::decode({p.m, end - first, p.k, p.a, b, p.c}, space.decoded);
    for (int64_t column = first; column < end; column += Isa::kWidth)
      Isa::strip(b.from(0, column - first), p.k, end - column, stripAt(column));
    if (end < p.n)
      space.lookahead.aimAt(p.b.from(0, end), p.k, std::min(span, p.n - end));
    else
      space.lookahead.aimAt(p.b.from(nextDepth > 0 ? p.k : 0, 0), nextDepth, std::min(span, p.n));

    for (int64_t row = 0; row < p.m; row += kTileRows)
      for (int64_t column = first; column < end; column += Isa::kWidth)
        runTile<Isa>({a + row * aPitch, aPitch, stripAt(column), p.k, p.c.from(row, column).data,
                      p.c.rowStride, end - column, p.alpha, p.adds,
                      space.lookahead.take(p.k / kStepsPerFetch)},
                     p.m - row);
  }
}

/// The size of the fewest equal parts, in whole units.
int64_t evenShare(int64_t size, int64_t most, int64_t unit) {
  return roundUp(divideUp(size, divideUp(size, most)), unit);
}

template <typename Isa>
void multiply(const Product &p, Workspace &space) {
  static_assert(kBlockDepth * Isa::kWidth <= kPanelFloats && kBlockRows % kTileRows == 0);
  int64_t height = evenShare(p.m, kBlockRows, kTileRows);
  int64_t depth = evenShare(p.k, kBlockDepth, p.b.isPacked() ? kBlockValues : 8);
  for (int64_t row = 0; row < p.m; row += height)
    for (int64_t step = 0; step < p.k; step += depth)
      multiplyBlock<Isa>({std::min(height, p.m - row), p.n, std::min(depth, p.k - step),
                          p.a.from(row, step), p.b.from(step, 0), p.c.from(row, 0), p.alpha,
                          p.adds || step > 0},
                         std::clamp<int64_t>(p.k - step - depth, 0, depth), space);
}

} // namespace

void multiplyByPanels(const Product &product, int lanes, std::byte *workspace) {
  auto &space = *new (workspace) Workspace;
#if defined(__x86_64__)
  if (lanes == Avx512::kLanes)
    return multiply<Avx512>(product, space);
  if (lanes == Avx2::kLanes)
    return multiply<Avx2>(product, space);
#endif
  multiply<Baseline>(product, space);
}

} // namespace neb::cpu
