// Searches for the cuts that make a step fastest.
#pragma once

#include "passes/partition/Placer.h"

namespace neb {

/// What is settled about one cut before the search.
struct CutChoice {
  std::optional<int> pinned; ///< The position that the job gave.
  bool relay = false;        ///< Its segment only passes tensors on, and takes no weights.
};

/// Moves each open cut, and each pair of neighbours, to its best position until none moves.
Cuts balanceCuts(const Skeleton &skeleton, const WeightOrder &order, const Route &route,
                 llvm::ArrayRef<CutChoice> choices, int64_t microBatches);

} // namespace neb
