// The compiler half of the CUDA backend.
#pragma once

#include "backends/Compilers.h"
#include "backends/cuda/Arch.h"

namespace neb::cuda {

/// Writes the stages' commands and the PTX of their kernels into `programFolder`.
Result<CompiledProgram> compileStages(const Arch &arch, Precision precision,
                                      llvm::ArrayRef<StageOp> stages,
                                      const std::filesystem::path &programFolder);

} // namespace neb::cuda
