// How weights are held under bf16, so that no micro-batch has to round them.
#pragma once

#include "ir/Ops.h"

namespace neb {

/// The operands that `op` multiplies as matrices.
llvm::MutableArrayRef<mlir::OpOperand> factorsOf(mlir::Operation *op);

/// Carries out each weight's `storage`: its conversions to `bf16` become reads of a variable that
/// holds the result. A weight that its device never rounds becomes `exact`.
void applyStorage(mlir::ModuleOp module, mlir::SymbolTable &symbols);

} // namespace neb
