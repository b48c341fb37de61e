#include "backends/Backends.h"

#include "backends/cpu/Target.h"
#include "backends/cpu/compiler/Compile.h"

namespace neb {

static Result<cpu::Target> findCpuTarget(const DeviceTarget &target) {
  if (target.device != "cpu")
    return badInput("this build of Nebula compiles only for the device \"cpu\", not \"{}\"",
                    target.device);
  return cpu::findTarget(target.target);
}

Status checkTarget(const DeviceTarget &target) {
  NEB_TRY(findCpuTarget(target));
  return {};
}

Result<CompiledProgram> compileStages(const DeviceTarget &target, llvm::ArrayRef<StageOp> stages,
                                      const std::filesystem::path &programFolder) {
  NEB_ASSIGN(cpu::Target cpuTarget, findCpuTarget(target));
  return cpu::compileStages(cpuTarget, stages, programFolder);
}

} // namespace neb
