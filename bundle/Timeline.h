// Predicts the time and memory of the stages that the passes have made.
#pragma once

#include "ir/Ops.h"

namespace neb::bundle {

/// About what a transfer takes on its link. The runtime packs integers by their range.
double wireBytes(TransferOp transfer);

/// The graphs of one mode with the codecs of the first steps, smallest bucket first.
llvm::SmallVector<GraphOp> firstGraphsOf(mlir::ModuleOp module, GraphMode mode);

/// The graphs that a typical step runs: a `train` graph for each micro-batch, longest rows first,
/// and then the `update` graph.
llvm::SmallVector<GraphOp> typicalStep(mlir::ModuleOp module);

struct StepTime {
  double seconds = 0;
  /// The part of it that each replica of each device computes for.
  llvm::StringMap<double> busySeconds;
};

StepTime predictStep(mlir::ModuleOp module, llvm::ArrayRef<GraphOp> step);

/// For each replica of each device, with as many micro-batches in flight as it may have.
llvm::StringMap<int64_t> predictMemory(mlir::ModuleOp module);

} // namespace neb::bundle
