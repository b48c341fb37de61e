// From an open job to finished stages.
#pragma once

#include "bundle/Compilation.h"
#include "tools/neb-compile/OpenJob.h"

namespace neb {

/// Imports the job and runs the passes: on the whole or, if it has them, part by part. Tensor files
/// are prepared in `scratch`, unless that is empty. The result refers to `context`.
Result<bundle::Compilation> lowerJob(mlir::MLIRContext &context, OpenJob source,
                                     const std::filesystem::path &scratch = {});

} // namespace neb
