// Spares each micro-batch the rounding of the weights.
#pragma once

#include "ir/Ops.h"

namespace neb {

/// Replaces each conversion of a weight to `bf16` by a read of a variable that holds the result.
/// A trained weight gets a copy, which the update writes. A frozen one is itself stored rounded.
void keepWeightsRounded(mlir::ModuleOp module, mlir::SymbolTable &symbols);

} // namespace neb
