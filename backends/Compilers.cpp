#include "backends/Compilers.h"

#define NEB_BACKEND(name)                                                                          \
  namespace neb::name {                                                                            \
  extern const BackendCompiler kCompiler;                                                          \
  }
#include "backends/Backends.def"

namespace neb {

static const BackendCompiler *findCompiler(const DeviceTarget &target) {
#define NEB_BACKEND(name)                                                                          \
  if (findBackend(target.backend) == findBackend(#name))                                           \
    return &name::kCompiler;
#include "backends/Backends.def"
  return nullptr;
}

Status checkTarget(const DeviceTarget &target) {
  if (const BackendCompiler *compiler = findCompiler(target))
    return compiler->checkTarget(target);
  return badInput("this build of Nebula does not compile for the device \"{}\"", target.backend);
}

Result<CompiledProgram> compileStages(const DeviceTarget &target, llvm::ArrayRef<StageOp> stages,
                                      const std::filesystem::path &programFolder) {
  NEB_TRY(checkTarget(target));
  return findCompiler(target)->compileStages(target, stages, programFolder);
}

std::vector<std::string> listHostWork(const DeviceTarget &target, llvm::ArrayRef<StageOp> stages) {
  auto *list = findCompiler(target)->listHostWork;
  return list ? list(stages) : std::vector<std::string>();
}

std::vector<std::string> describeAttention(const DeviceTarget &target,
                                           llvm::ArrayRef<StageOp> stages) {
  auto *describe = findCompiler(target)->describeAttention;
  return describe ? describe(target, stages) : std::vector<std::string>();
}

} // namespace neb
