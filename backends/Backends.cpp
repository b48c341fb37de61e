#include "backends/Backends.h"

#include "backends/cpu/Target.h"
#include "backends/cpu/compiler/Compile.h"
#include "backends/cuda/compiler/Compile.h"
#include "backends/npu/compiler/Compile.h"

namespace neb {

Status checkTarget(const DeviceTarget &target) {
  if (target.device == "cuda") {
    NEB_TRY(cuda::findArch(target.arch));
    return {};
  }
  if (target.device == "npu")
    NEB_TRY(npu::findTarget(target.npuTarget));
  else if (target.device != "cpu")
    return badInput("this build of Nebula does not compile for the device \"{}\"", target.device);
  // For an NPU, this is its host's.
  NEB_TRY(cpu::findTarget(target.target));
  return {};
}

Result<CompiledProgram> compileStages(const DeviceTarget &target, llvm::ArrayRef<StageOp> stages,
                                      const std::filesystem::path &programFolder) {
  NEB_TRY(checkTarget(target));
  if (target.device == "cuda")
    return cuda::compileStages(*cuda::findArch(target.arch), target.precision, stages,
                               programFolder);
  auto compileForCpu = [&](llvm::ArrayRef<StageOp> share, const std::filesystem::path &folder) {
    return cpu::compileStages(*cpu::findTarget(target.target), share, folder);
  };
  if (target.device == "npu")
    return npu::compileStages(*npu::findTarget(target.npuTarget), stages, programFolder,
                              compileForCpu);
  return compileForCpu(stages, programFolder);
}

std::vector<std::string> listHostWork(const DeviceTarget &target, llvm::ArrayRef<StageOp> stages) {
  return target.device == "npu" ? npu::listHostWork(stages) : std::vector<std::string>();
}

} // namespace neb
