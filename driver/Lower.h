// The one path from a job to verified stages and their plan.
#pragma once

#include "bundle/Compilation.h"
#include "driver/OpenJob.h"

namespace neb {

/// Imports the job, runs the passes, and refuses whatever could not be compiled or run. Tensor
/// files are prepared in `scratch`, unless that is empty. The result refers to `context`.
Result<bundle::Compilation> lowerJob(mlir::MLIRContext &context, const OpenJob &source,
                                     const std::filesystem::path &scratch = {});

} // namespace neb
