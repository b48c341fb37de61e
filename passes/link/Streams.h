// Joins programs of which all stream to the last.
#pragma once

#include "ir/Ops.h"

namespace neb {

/// Gives the graphs, stages and sums of an outlined program names that no other has.
void qualifyByModel(mlir::ModuleOp program, bool isLast);

/// Makes each graph of `producer` go on with a copy of the consumer's stages for the shapes that it
/// streams. Its inputs that are streamed unchanged get the consumer's limits.
mlir::LogicalResult appendConsumer(mlir::ModuleOp producer, mlir::ModuleOp consumer);

} // namespace neb
