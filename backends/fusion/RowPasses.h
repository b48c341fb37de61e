// How a kernel walks one row. A reduction must end before its result is used, so a row takes
// several passes; a layer norm takes three. They all find the row in the first-level cache.
#pragma once

#include "backends/fusion/Kernel.h"

#include <llvm/ADT/MapVector.h>

namespace neb::fusion {

struct RowPasses {
  struct Pass {
    std::vector<int> before; ///< The instructions that run once for the row, ahead of the loop.
    std::vector<int> reload; ///< The values that the loop takes from an earlier pass.
    std::vector<int> loop;   ///< The instructions that run for each vector of columns.
  };

  /// The sum of exp(`values` - max(`largest`, a constant)), where `largest` reduces `values`.
  struct SumOfPowers {
    int values;
    int largest;
    int shift; ///< What is taken from each value.
  };

  /// If it `rescalesSums`, a softmax's sum shares the pass of its largest value, and is scaled down
  /// whenever that grows. That takes more exponentials, and so pays only if a row is in no cache.
  explicit RowPasses(const Kernel &kernel, bool rescalesSums = false);

  /// Those sums, by instruction.
  llvm::MapVector<int, SumOfPowers> rescaled;
  std::vector<Pass> passes;
  /// Whether an instruction has a value for each column, and not one for the row.
  std::vector<bool> varies;
  /// For a value that a later pass reloads, its place among the bytes kept for each column.
  llvm::DenseMap<int, int64_t> keptAt;
  int64_t keptBytesPerColumn = 0;
};

} // namespace neb::fusion
