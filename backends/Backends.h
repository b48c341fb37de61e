// The compiler halves of the backends, by the name that a job gives its `device`. The runtime
// halves are behind `openDevice` (runtime/device/Device.h).
#pragma once

#include "ir/Ops.h"
#include "support/Error.h"
#include "support/Precision.h"

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace neb {

/// What a cloud says of its hardware.
struct DeviceTarget {
  std::string device = "cpu";
  std::string target;    ///< The instruction set to build for. Empty means that of this machine.
  std::string arch;      ///< Of a GPU.
  std::string npuTarget; ///< The OpenVINO device that stands for an NPU.
  Precision precision = Precision::Fp32;
};

struct CompiledProgram {
  uint64_t scratchBytes = 0; ///< What the device allocates for itself, whichever stage runs.
};

/// Fails, naming the choices, unless a backend builds for `target`.
Status checkTarget(const DeviceTarget &target);

/// Compiles one cloud's stages, which it leaves unchanged, into `programFolder`. `stages[i]`
/// becomes entry `i` of the device that opens the folder.
Result<CompiledProgram> compileStages(const DeviceTarget &target, llvm::ArrayRef<StageOp> stages,
                                      const std::filesystem::path &programFolder);

/// The kinds of work in `stages` that an accelerator leaves to its host, in words for the plan.
std::vector<std::string> listHostWork(const DeviceTarget &target, llvm::ArrayRef<StageOp> stages);

} // namespace neb
