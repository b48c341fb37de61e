// The inner loops of `multiplyByPanels`. They are written once, for any width of vector, and are
// inlined into a function for each instruction set.
#pragma once

#include "backends/cpu/runtime/Matrix.h"

#include <cstring>
#include <span>
#include <type_traits>

#define NEB_INLINE [[gnu::always_inline]] inline
#define NEB_INLINED __attribute__((always_inline)) // for a lambda

namespace neb::cpu::panels {

constexpr int64_t kLineBytes = 64;
/// A tile of `c` stays in registers: this many rows, by a few vectors.
constexpr int kTileRows = 6;
/// A panel of `b` stays in the second-level cache while a block of `a` passes it.
constexpr int64_t kBlockRows = 516;
constexpr int64_t kBlockDepth = 576;
constexpr int64_t kPanelFloats = 64 * kBlockDepth;
/// The padding keeps a block's rows out of each other's cache sets.
constexpr int64_t kBlockPitch = kBlockDepth + 16;
/// A tile fetches one line of the next panel for each so many steps along `k`.
constexpr int kStepsPerFetch = 8;

template <typename T, int Lanes>
using Vector [[gnu::vector_size(sizeof(T) * Lanes)]] = T;

/// `Element` is `float`, or `uint16_t` for bf16. Vectors pass by reference, since their calling
/// convention depends on the instruction set.
template <int Lanes, typename Element>
NEB_INLINE void load(Vector<float, Lanes> &values, const Element *source) {
  Vector<Element, Lanes> stored;
  std::memcpy(&stored, source, sizeof stored);
  if constexpr (std::is_same_v<Element, float>) {
    values = stored;
  } else {
    auto bits = __builtin_convertvector(stored, Vector<uint32_t, Lanes>) << 16;
    std::memcpy(&values, &bits, sizeof values);
  }
}

template <int Lanes, typename Element>
NEB_INLINE void copyVector(const Element *source, float *target) {
  Vector<float, Lanes> values;
  load<Lanes>(values, source);
  std::memcpy(target, &values, sizeof values);
}

/// Turns eight runs of four elements into four runs of eight.
template <typename Element>
NEB_INLINE void copyTransposed(const Element *source, int64_t stride, float *target,
                               int64_t pitch) {
  Vector<float, 8> in[4], pairs[4], out[4];
  for (int i = 0; i < 4; ++i) {
    Vector<float, 4> low, high;
    load<4>(low, source + i * stride);
    load<4>(high, source + (i + 4) * stride);
    in[i] = __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
  }
  for (int i = 0; i < 4; i += 2) {
    pairs[i] = __builtin_shufflevector(in[i], in[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
    pairs[i + 1] = __builtin_shufflevector(in[i], in[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
  }
  for (int i = 0; i < 4; i += 2) {
    auto &first = pairs[i / 2], &second = pairs[i / 2 + 2];
    out[i] = __builtin_shufflevector(first, second, 0, 1, 8, 9, 4, 5, 12, 13);
    out[i + 1] = __builtin_shufflevector(first, second, 2, 3, 10, 11, 6, 7, 14, 15);
  }
  for (int i = 0; i < 4; ++i)
    std::memcpy(target + i * pitch, &out[i], sizeof out[i]);
}

template <typename Element>
NEB_INLINE void packAs(Factor matrix, int64_t rows, int64_t columns, float *target, int64_t pitch) {
  const auto *data = reinterpret_cast<const Element *>(matrix.data);
  int64_t wholeRows = 0, wholeColumns = columns / 8 * 8;
  if (matrix.columnStride == 1) {
    wholeRows = rows;
    for (int64_t row = 0; row < rows; ++row)
      for (int64_t column = 0; column < wholeColumns; column += 8)
        copyVector<8>(data + row * matrix.rowStride + column, target + row * pitch + column);
  } else if (matrix.rowStride == 1) {
    wholeRows = rows / 4 * 4;
    for (int64_t column = 0; column < wholeColumns; column += 8)
      for (int64_t row = 0; row < wholeRows; row += 4)
        copyTransposed(data + column * matrix.columnStride + row, matrix.columnStride,
                       target + row * pitch + column, pitch);
  }
  for (int64_t row = wholeColumns == columns ? wholeRows : 0; row < rows; ++row)
    for (int64_t column = row < wholeRows ? wholeColumns : 0; column < columns; ++column)
      copyVector<1>(data + row * matrix.rowStride + column * matrix.columnStride,
                    target + row * pitch + column);
}

/// Copies a corner of `matrix` into rows of floats that lie `pitch` apart.
NEB_INLINE void packMatrix(Factor matrix, int64_t rows, int64_t columns, float *target,
                           int64_t pitch) {
  if (matrix.isBf16())
    packAs<uint16_t>(matrix, rows, columns, target, pitch);
  else
    packAs<float>(matrix, rows, columns, target, pitch);
}

/// The same for a strip of a panel. Its rows are `Width` long, and end in zeros if they must.
template <int Width>
NEB_INLINE void packStrip(Factor matrix, int64_t rows, int64_t columns, float *target) {
  if (columns >= Width)
    return packMatrix(matrix, rows, Width, target, Width);
  std::memset(target, 0, rows * Width * sizeof(float));
  packMatrix(matrix, rows, columns, target, Width);
}

struct Tile {
  const float *a;
  int64_t aPitch; ///< `kBlockPitch`, in integers.
  const float *b; ///< A strip, with that of the low-rank term after it.
  int64_t depth;
  LowRank lowRank;
  /// In integers: what a unit stands for in each row of `a` and each column of `b`, and what each
  /// adds to its sums beside the product.
  const float *rowScales, *columnScales;
  const int32_t *rowExcess, *columnExcess;
  float *c;
  int64_t cPitch;
  int64_t columns; ///< Left in `c`, from the tile's first.
  float alpha;
  bool adds;
  const std::byte *const *fetches;
};

template <int Lanes, int Rows, int Vectors>
NEB_INLINE void addStep(Vector<float, Lanes> (&sums)[Rows][Vectors], const float *a, int64_t aPitch,
                        const float *b) {
  Vector<float, Lanes> across[Vectors];
#pragma GCC unroll 4
  for (int64_t vector = 0; vector < Vectors; ++vector)
    load<Lanes>(across[vector], b + vector * Lanes);
#pragma GCC unroll 6
  for (int64_t row = 0; row < Rows; ++row)
#pragma GCC unroll 4
    for (int64_t vector = 0; vector < Vectors; ++vector)
      sums[row][vector] += a[row * aPitch] * across[vector];
}

template <int Lanes, int Rows, int Vectors>
NEB_INLINE void storeSums(const Vector<float, Lanes> (&sums)[Rows][Vectors], float alpha, bool adds,
                          float *c, int64_t pitch) {
#pragma GCC unroll 6
  for (int64_t row = 0; row < Rows; ++row)
#pragma GCC unroll 4
    for (int64_t vector = 0; vector < Vectors; ++vector) {
      float *target = c + row * pitch + vector * Lanes;
      Vector<float, Lanes> values = sums[row][vector] * alpha, old;
      if (adds) {
        load<Lanes>(old, target);
        values += old;
      }
      std::memcpy(target, &values, sizeof values);
    }
}

/// Stores those columns of a tile that `c` has.
[[gnu::noinline]] inline void storeEdge(const Tile &tile, Matrix sums, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
    float *target = tile.c + row * tile.cPitch, *source = sums.from(row, 0).data;
    for (int64_t column = 0; column < tile.columns; ++column)
      target[column] = tile.adds ? target[column] + source[column] : source[column];
  }
}

/// Calls `step(a, b)` for every `Stride` steps along `k`, and meanwhile fetches what comes after.
template <int Width, int Rows, int Columns, int Stride = 1, typename Step>
NEB_INLINE void forEachStep(const Tile &tile, const Step &step) {
  for (int64_t row = 0; row < Rows; ++row)
    for (int64_t column = 0; column < Columns; column += kLineBytes / sizeof(float))
      __builtin_prefetch(tile.c + row * tile.cPitch + column, /*rw=*/1);

  const float *a = tile.a, *b = tile.b;
  for (const std::byte *line : std::span(tile.fetches, tile.depth / kStepsPerFetch)) {
    __builtin_prefetch(line, /*rw=*/0, /*locality=*/2);
#pragma GCC unroll 8
    for (int count = 0; count < kStepsPerFetch; count += Stride, a += Stride, b += Stride * Width)
      step(a, b);
  }
#pragma GCC unroll 1
  for (int64_t count = 0; count < tile.depth % kStepsPerFetch;
       count += Stride, a += Stride, b += Stride * Width)
    step(a, b);
}

/// Adds the low-rank term to the sums, and those to `c`.
template <int Lanes, int Width, int Rows, int Vectors>
NEB_INLINE void finishTile(const Tile &tile, Vector<float, Lanes> (&sums)[Rows][Vectors]) {
  constexpr int64_t kColumns = int64_t{Vectors} * Lanes;
  const Matrix &a = tile.lowRank.a;
#pragma GCC unroll 1
  for (int64_t step = 0; step < tile.lowRank.k; ++step)
    addStep<Lanes>(sums, a.data + step, a.rowStride, tile.b + (tile.depth + step) * Width);

  if (tile.columns >= kColumns)
    return storeSums<Lanes>(sums, tile.alpha, tile.adds, tile.c, tile.cPitch);
  float edge[Rows * kColumns];
  storeSums<Lanes>(sums, tile.alpha, /*adds=*/false, edge, kColumns);
  storeEdge(tile, {edge, kColumns, 1}, Rows);
}

template <int Lanes, int Width, int Rows, int Vectors>
NEB_INLINE void multiplyTile(const Tile &tile) {
  Vector<float, Lanes> sums[Rows][Vectors] = {};
  int64_t aPitch = tile.aPitch;
  forEachStep<Width, Rows, Vectors * Lanes>(tile, [&](const float *a, const float *b) NEB_INLINED {
    addStep<Lanes>(sums, a, aPitch, b);
  });
  finishTile<Lanes, Width>(tile, sums);
}

} // namespace neb::cpu::panels
