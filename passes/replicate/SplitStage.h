// Cuts one stage into several.
#pragma once

#include "ir/Ops.h"

namespace neb {

/// The parts of a replica's weight gradients. Only the last one's reduction is waited for, and each
/// costs a little fusion.
constexpr int64_t kBackwardParts = 8;

/// The number of replicas that run `stage`.
int64_t replicasOf(StageOp stage);

/// Replaces `stage` by a chain of stages, one for each number that `partOf` gives its stores. Any
/// other op goes to the first part that needs it. The first part keeps the name, and the others add
/// their number. Returns the parts in order.
llvm::SmallVector<StageOp> splitStage(StageOp stage,
                                      llvm::function_ref<int(mlir::Operation *store)> partOf);

} // namespace neb
