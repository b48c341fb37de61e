// The passes of `Passes.td`.
#pragma once

#include "ir/Ops.h"

#include <mlir/Pass/Pass.h>

namespace neb {

#define GEN_PASS_DECL
#include "passes/Passes.h.inc"

/// The part of all micro-batches that each of these buckets is expected to run. If none says, the
/// last runs them all.
llvm::SmallVector<double> sharesOf(llvm::ArrayRef<GraphOp> graphs);

ScheduleKind scheduleKindOf(mlir::ModuleOp module);

/// Erases the ops of `block` that have no effect and no use.
void eraseDeadOps(mlir::Block &block);

/// Whether `op` only presents its operand's elements in another arrangement, at no cost.
inline bool isView(mlir::Operation *op) {
  return llvm::isa<ReshapeOp, TransposeOp, BroadcastOp, SliceOp>(op);
}

/// Attention can write its result in a transposed order at once, so that form is the one to keep.
inline bool isKeptTranspose(mlir::Operation *op) {
  return llvm::isa<TransposeOp>(op) &&
         llvm::isa_and_present<AttentionOp, AttentionGradOp>(op->getOperand(0).getDefiningOp());
}

} // namespace neb
