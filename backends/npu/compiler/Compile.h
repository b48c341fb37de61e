// The compiler half of the NPU backend.
#pragma once

#include "backends/Compilers.h"
#include "backends/npu/Target.h"

namespace neb::npu {

/// The compiler half of the backend that runs the host's share.
using HostCompiler = llvm::function_ref<Result<CompiledProgram>(llvm::ArrayRef<StageOp>,
                                                                const std::filesystem::path &)>;

/// Writes the stages' graphs as ONNX, the host's program, and the order in which they run.
Result<CompiledProgram> compileStages(const Target &target, llvm::ArrayRef<StageOp> stages,
                                      const std::filesystem::path &programFolder,
                                      HostCompiler compileForHost);

/// The kinds of work in `stages` that the host does.
std::vector<std::string> listHostWork(llvm::ArrayRef<StageOp> stages);

} // namespace neb::npu
