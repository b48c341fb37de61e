// The compiler half of the CPU backend.
#pragma once

#include "backends/Compilers.h"
#include "backends/cpu/Target.h"

namespace neb::cpu {

/// Writes the kernel library and the program that calls it.
Result<CompiledProgram> compileStages(const Target &target, llvm::ArrayRef<StageOp> stages,
                                      const std::filesystem::path &programFolder);

} // namespace neb::cpu
