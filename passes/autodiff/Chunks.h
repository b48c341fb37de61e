// Running each chunk of logits beside its gradient; `neb-chunk-logits` makes the chunks.
#pragma once

#include "ir/Ops.h"

namespace neb {

/// Moves each chunk of a differentiated graph into the backward pass, to just before the ops that
/// read it, and the sum of the loss to the end. Nothing moves if a gradient needs the loss itself.
void moveChunksToTheirGradients(mlir::Block &body);

} // namespace neb
