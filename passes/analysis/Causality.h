// Finds the activations in which a position must not learn of later ones.
#pragma once

#include "ir/Ops.h"

namespace neb {

/// The values of a forward pass that causal attention has made or will read as its queries. An
/// encoder's output is not among them: a decoder reads it only as keys and values.
llvm::DenseSet<mlir::Value> findCausalValues(GraphOp graph);

} // namespace neb
