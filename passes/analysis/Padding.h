// Finds the activations whose padding the loss does not depend on.
#pragma once

#include "passes/analysis/Provenance.h"

namespace neb {

/// A mask input of `[rows, length]` such that the tokens of `activation` after each row's last one
/// may be replaced by zeros without changing the loss or any gradient; or null if none can be
/// shown. A row without any one must be left whole. It relies on padding's labels being ignored
/// ones.
mlir::Value findPaddingMask(mlir::Value activation, const Provenance &provenance);

} // namespace neb
