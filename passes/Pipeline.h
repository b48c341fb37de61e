// The passes in their order.
#pragma once

#include <mlir/Pass/PassManager.h>

namespace neb {

/// From a job's forward graphs to verified stages; `--neb-pipeline` in `neb-opt`.
void buildPipeline(mlir::OpPassManager &passes);

/// The start of that pipeline, as far as choosing the number of micro-batches.
void buildBatchingPipeline(mlir::OpPassManager &passes);

/// Makes every pass and the pipeline known by name.
void registerPasses();

} // namespace neb
