// The first layers of a model, if they give a row the same output in every epoch.
#pragma once

#include "passes/analysis/Provenance.h"

namespace neb {

/// The ops of a training graph's first segment whose results are worth keeping for each row, and
/// the activations that those are made from. They read no trained weight and draw nothing. Ops that
/// are not activations, as those of masks, are left out. It is empty if nothing would repay its
/// room.
llvm::DenseSet<mlir::Operation *> findFrozenPrefix(GraphOp graph, const mlir::SymbolTable &symbols);

} // namespace neb
