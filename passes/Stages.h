// Builds stages, and the transfers between them, in a graph that is outlined already.
#pragma once

#include "ir/Builder.h"

namespace neb {

using Values = llvm::SmallVector<mlir::Value>;

/// `buildBody` gets the body's arguments, may add more with `takeIn`, and returns the results.
StageOp buildStage(Builder &b, Phase phase, const llvm::Twine &name, llvm::StringRef device,
                   mlir::ValueRange operands,
                   llvm::function_ref<Values(mlir::ValueRange)> buildBody);

/// Makes `values` further operands of the stage that `b` is building, and returns them as
/// arguments.
Values takeIn(Builder &b, mlir::ValueRange values);

/// The stage of an update graph that reads the step's sums on `device`. A device that trains
/// nothing gets one.
StageOp firstStageOf(GraphOp update, llvm::StringRef device);

/// Replaces `stage` by one with a result for each value that it now yields. The first of those take
/// the place of `kept`.
StageOp retypeStage(StageOp stage, mlir::ValueRange kept);

} // namespace neb
