// Which thread takes which elements of a fused kernel's rows and columns.
//
// Threads are numbered across the grid, and each `lanes` of them in turn are a team that works on
// one row. Neighbouring lanes take neighbouring columns, so a warp's accesses are coalesced.
#pragma once

#include "backends/fusion/Kernel.h"

namespace neb::cuda {

/// Where a kernel reads and writes every tensor in order or as one value, its shape does not
/// matter. Giving it rows of one thread's share lets all such shapes share their code.
void flatten(fusion::Kernel &kernel);

struct Mapping {
  explicit Mapping(const fusion::Kernel &kernel);

  /// Whether a team shares values, which keeps it within a block. Its lanes are then a power of two
  /// or whole warps.
  bool reducesRows = false;
  bool sumsColumns = false;
  int64_t lanes = 1;
  int share = 1;           ///< The elements that a thread holds at a time.
  bool isAdjacent = false; ///< Whether they lie side by side, and not `lanes` apart.
  /// Fewer than the rows only if the kernel sums columns. Each team then takes every so many-th
  /// row, and leaves a row of partial sums.
  int64_t teams = 1;
  int threads = 0; ///< In a block.

  /// The columns that a team holds at a time.
  int64_t span() const { return lanes * share; }
};

} // namespace neb::cuda
