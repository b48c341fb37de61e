// Predicts a step's time by playing the runtime's schedule with estimated costs.
#pragma once

#include "frontends/job/Batching.h"
#include "ir/Ops.h"

namespace neb::bundle {

/// What a tensor takes on a link, at most: the runtime packs integers by their range.
double wireBytes(mlir::Value value);

/// The graphs that a typical step runs: a `train` graph for each micro-batch, longest rows first,
/// and then the `update` graph.
llvm::SmallVector<GraphOp> typicalStep(mlir::ModuleOp module, const job::Batching &batching);

struct StepTime {
  double seconds = 0;
  /// The part of it that each cloud computes for.
  llvm::StringMap<double> busySeconds;
};

StepTime predictStep(mlir::ModuleOp module, llvm::ArrayRef<GraphOp> step);

} // namespace neb::bundle
