// Gives weights the types that they are held in, so that no micro-batch keeps a converted copy.
#pragma once

#include "backends/Traits.h"
#include "ir/Ops.h"

namespace neb {

/// The operands that `op` multiplies as matrices.
llvm::MutableArrayRef<mlir::OpOperand> factorsOf(mlir::Operation *op);

inline bool isLookup(mlir::OpOperand &use) {
  return llvm::isa<GatherOp>(use.getOwner()) && use.getOperandNumber() == 0;
}

/// Carries out each weight's `storage`. A weight whose device has no use for it becomes `exact`.
/// `traits` are by segment.
void applyStorage(mlir::ModuleOp module, mlir::SymbolTable &symbols, llvm::ArrayRef<Traits> traits);

} // namespace neb
