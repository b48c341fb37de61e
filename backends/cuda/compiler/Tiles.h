// Products of small matrices on the tensor cores, for attention and for experts.
//
// A warp holds 16 rows of a matrix in its registers, as a list of fragments of 8 columns. Lane
// 4g + t has four values of each: at rows g, g, g + 8, g + 8 and columns 2t, 2t + 1, 2t, 2t + 1.
// That is how `mma.m16n8k8` gives its results. Of its left operand that lane supplies rows g,
// g + 8, g, g + 8 at depths t, t, t + 4, t + 4, and of its right one column g at depths t, t + 4.
#pragma once

#include "backends/cuda/compiler/StepWriter.h"

namespace neb::cuda {

constexpr int kFragmentRows = 16, kFragmentColumns = 8, kFragmentValues = 4;
/// The neighbouring lanes that hold one row between them.
constexpr int kLanesPerRow = 4;

/// Which of a lane's two rows holds the value at `position` of its fragments.
inline int halfOf(size_t position) { return static_cast<int>(position / 2 % 2); }

/// One head's matrix of a tensor of [batch, heads, rows, columns], in global memory.
struct HeadMatrix {
  HeadMatrix(Code &code, const View &view, const Reg &batch, const Reg &head);

  Reg offsetOf(const Reg &row, const Reg &column) const;

  Array elements;
  Reg rows, rowStride, columnStride;
  int64_t width;
  int vector; ///< How many neighbours in a row one access can take.
};

/// Some rows of a `HeadMatrix` in shared memory, as f32, with zeros past its edges.
class Tile {
public:
  Tile(Code &code, int64_t rows, int64_t width);
  static int64_t bytes(int64_t rows, int64_t width);

  /// By the whole block. A barrier must come before, unless this is the first time, and after.
  void fill(const HeadMatrix &source, const Reg &firstRow) const;
  /// The same from any source. `load(row, column)` gives `share` neighbours: along the row, or else
  /// `downward`. The threads must divide the tile evenly.
  void fill(Code &code, int share, bool downward,
            llvm::function_ref<Regs(const Reg &, const Reg &)> load) const;

private:
  friend class Multiplier;
  int64_t rows, width, stride;
  Array elements;
};

class Multiplier {
public:
  /// With `keepsF32`, each operand is split into two TF32 numbers, and a product takes three.
  Multiplier(Code &code, bool keepsF32);

  /// Where the value at `position` of this lane's fragments lies, among the block's rows.
  Reg rowOf(size_t position) const;
  Reg columnOf(size_t position) const;

  /// The dot products of this warp's rows of `own` with all rows of `other`. With `isMirrored`
  /// they have the bits that they would have with the two tiles swapped.
  Regs dotRows(const Tile &own, const Tile &other, bool isMirrored) const;
  /// `sums` + `weights` x `other`.
  Regs addWeightedRows(Regs sums, const Regs &weights, const Tile &other) const;
  /// Zeros, as wide as a tile of that width.
  Regs zeros(int64_t width) const;
  /// Stores the values that lie inside `target`.
  void store(const Regs &values, const HeadMatrix &target, const Reg &firstRow) const;

private:
  struct Operand {
    Regs high, low;
  };
  Operand split(const Regs &values) const;
  void accumulate(Regs &sums, int fragment, const Operand &a, const Operand &b,
                  bool isMirrored) const;

  Code &code;
  bool keepsF32;
  Reg g, t, firstRow;
};

} // namespace neb::cuda
