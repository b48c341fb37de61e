// Where a tensor's elements lie in a buffer. Reshapes, transposes, broadcasts and slices only
// change this, and so cost nothing at run time.
#pragma once

#include "ir/Types.h"

#include <optional>

namespace neb::fusion {

using Sizes = llvm::ArrayRef<int64_t>;

int64_t product(Sizes sizes);

/// The last axis whose size is not one, or -1. Kernels put their vectors along it.
int64_t columnAxis(Sizes shape);

/// Axes that follow one another in memory, taken as one.
struct Run {
  int64_t size;
  int64_t stride;
  bool operator==(const Run &) const = default;
};

/// A layout as a kernel sees it: a row's number, written in the mixed radix of `rows`, gives the
/// start of that row.
struct Addressing {
  llvm::SmallVector<Run, 2> rows; ///< Outermost first; empty if all rows start at one place.
  int64_t columnStride = 0;
  int64_t offset = 0;
  bool operator==(const Addressing &) const = default;
};

/// Strides and the offset count elements. An axis of size one has stride zero.
struct Layout {
  Shape shape;
  Shape strides;
  int64_t offset = 0;

  static Layout dense(Sizes shape);
  /// Every element at one place.
  static Layout uniform(Sizes shape);

  int64_t rank() const { return static_cast<int64_t>(shape.size()); }
  int64_t elements() const { return product(shape); }
  bool isDense() const { return *this == dense(shape); }
  /// Whether BLAS can read the last two axes as they lie.
  bool holdsMatrices() const;

  /// Empty if no strides give that shape, so that the elements must be copied.
  std::optional<Layout> reshaped(Sizes newShape) const;
  Layout permuted(Sizes permutation) const;
  /// Repeats axes of size one, or cuts down axes that only repeat.
  Layout resized(Sizes newShape) const;
  Layout sliced(Sizes starts, Sizes steps, Sizes newShape) const;

  /// For a layout that counts a tensor's elements in their order: the same elements, where that
  /// tensor lies as `stored`. Empty if no strides give that.
  std::optional<Layout> within(const Layout &stored) const;

  /// With `byColumn`, the column axis gives the columns; without, each element is a row.
  Addressing addressing(bool byColumn) const;

  bool operator==(const Layout &) const = default;
};

} // namespace neb::fusion
