// The passes of `Passes.td`.
#pragma once

#include "ir/Ops.h"

#include <mlir/Pass/Pass.h>

namespace neb {

#define GEN_PASS_DECL
#include "passes/Passes.h.inc"

/// The outputs of a training or evaluation graph. Their quotient is the loss.
constexpr llvm::StringLiteral kLossSumOutput = "loss_sum";
constexpr llvm::StringLiteral kTargetsOutput = "targets";

/// The graphs of one mode, smallest bucket first.
llvm::SmallVector<GraphOp> graphsOf(mlir::ModuleOp module, GraphMode mode);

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

} // namespace neb
