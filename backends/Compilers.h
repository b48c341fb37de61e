// The compiler halves of the backends, by the name that a job gives its `device`. The runtime
// halves are behind `openDevice` (runtime/device/Device.h).
#pragma once

#include "backends/Traits.h"
#include "ir/Ops.h"
#include "support/Error.h"

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace neb {

struct CompiledProgram {
  uint64_t scratchBytes = 0; ///< What the device allocates for itself, whichever stage runs.
};

/// The functions below, for one backend. The last two may be null.
struct BackendCompiler {
  Status (*checkTarget)(const DeviceTarget &);
  Result<CompiledProgram> (*compileStages)(const DeviceTarget &, llvm::ArrayRef<StageOp>,
                                           const std::filesystem::path &);
  std::vector<std::string> (*listHostWork)(llvm::ArrayRef<StageOp>);
  std::vector<std::string> (*describeAttention)(const DeviceTarget &, llvm::ArrayRef<StageOp>);
};

/// Fails, naming the choices, unless a backend builds for `target`.
Status checkTarget(const DeviceTarget &target);

/// Compiles one device's stages, which it leaves unchanged, into `programFolder`. `stages[i]`
/// becomes entry `i` of the device that opens the folder.
Result<CompiledProgram> compileStages(const DeviceTarget &target, llvm::ArrayRef<StageOp> stages,
                                      const std::filesystem::path &programFolder);

/// The kinds of work in `stages` that an accelerator leaves to its host, in words for the plan.
std::vector<std::string> listHostWork(const DeviceTarget &target, llvm::ArrayRef<StageOp> stages);

/// Which kernels run the attention in `stages`, likewise, if the backend has several.
std::vector<std::string> describeAttention(const DeviceTarget &target,
                                           llvm::ArrayRef<StageOp> stages);

} // namespace neb
