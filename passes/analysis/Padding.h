// Finds the activations whose padding the loss does not depend on.
#pragma once

#include "passes/analysis/Provenance.h"

namespace neb {

/// Inputs of `[rows, length]` that tell which tokens matter: in each row, those up to the last with
/// a one in `mask` or with a label. A row without any one in `mask` matters whole.
struct Padding {
  mlir::Value mask;
  mlir::Value labels = {}; ///< Null if the loss reads no position by its label.
};

/// Whether `input` is a mask of the right shape, and does not start in a later segment.
bool mayMask(InputOp input, mlir::Value activation);

/// The other tokens of `activation` may be replaced by zeros without changing the loss or any
/// gradient. `mask` is null if that cannot be shown.
Padding findPadding(mlir::Value activation, const Provenance &provenance);

} // namespace neb
