#include "backends/cpu/compiler/Library.h"

#include "backends/cpu/compiler/LowerToLlvm.h"
#include "support/Files.h"

#include <llvm-c/Core.h>
#include <llvm-c/Transforms/PassBuilder.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Support/FileUtilities.h>
#include <llvm/Support/Program.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>

namespace neb::cpu {

static Result<std::unique_ptr<llvm::TargetMachine>> createMachine(const Target &target) {
  llvm::InitializeAllTargets();
  llvm::InitializeAllTargetInfos();
  llvm::InitializeAllTargetMCs();
  llvm::InitializeAllAsmPrinters();
  llvm::Triple triple{llvm::StringRef(target.triple)};
  std::string error;
  const llvm::Target *backend = llvm::TargetRegistry::lookupTarget(triple, error);
  if (!backend)
    return systemFailure("the installed LLVM cannot build for {}: {}", target.name, error);
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Fast;
  return std::unique_ptr<llvm::TargetMachine>(
      backend->createTargetMachine(triple, target.processor, "", options, llvm::Reloc::PIC_));
}

/// The loops come vectorised, so tidying them is enough, and much quicker than `-O2`. LLVM's C
/// interface runs a pipeline without the headers of every pass.
static Status optimize(llvm::Module &module, llvm::TargetMachine &machine) {
  std::unique_ptr<LLVMOpaquePassBuilderOptions, decltype(&LLVMDisposePassBuilderOptions)> options(
      LLVMCreatePassBuilderOptions(), LLVMDisposePassBuilderOptions);
  LLVMErrorRef error = LLVMRunPasses(
      llvm::wrap(&module),
      "function(early-cse,instcombine<no-verify-fixpoint>,loop-mssa(loop-rotate,licm),simplifycfg)",
      reinterpret_cast<LLVMTargetMachineRef>(&machine), options.get());
  if (error)
    return systemFailure("cannot optimise the kernels: {}", llvm::toString(llvm::unwrap(error)));
  return {};
}

static Result<std::string> compileObject(mlir::ModuleOp kernels, const Target &target) {
  NEB_ASSIGN(std::unique_ptr<llvm::TargetMachine> machine, createMachine(target));
  llvm::LLVMContext context;
  std::unique_ptr<llvm::Module> module = lowerToLlvm(kernels, context);
  if (!module)
    return systemFailure("cannot lower the kernels; this is a fault in Nebula");
  module->setTargetTriple(machine->getTargetTriple());
  module->setDataLayout(machine->createDataLayout());
  for (llvm::Function &function : *module)
    if (!function.isDeclaration())
      function.addFnAttr("prefer-vector-width", std::to_string(target.lanes * 32));
  NEB_TRY(optimize(*module, *machine));

  llvm::SmallString<0> object;
  llvm::raw_svector_ostream stream(object);
  llvm::legacy::PassManager passes;
  if (machine->addPassesToEmitFile(passes, stream, nullptr, llvm::CodeGenFileType::ObjectFile))
    return systemFailure("the installed LLVM cannot write objects for {}", target.name);
  passes.run(*module);
  return std::string(object);
}

static Result<std::string> findLinker() {
  for (const std::string &name :
       {fmt::format("ld.lld-{}", LLVM_VERSION_MAJOR), std::string("ld.lld"), std::string("ld")})
    if (llvm::ErrorOr<std::string> path = llvm::sys::findProgramByName(name))
      return *path;
  return systemFailure("found no linker for the kernels on PATH; install lld-{}",
                       LLVM_VERSION_MAJOR);
}

Status buildLibrary(mlir::ModuleOp kernels, const Target &target,
                    const std::filesystem::path &path) {
  NEB_ASSIGN(std::string linker, findLinker());
  NEB_ASSIGN(std::string object, compileObject(kernels, target));
  std::string libraryPath = std::filesystem::absolute(path), objectPath = libraryPath + ".o";
  llvm::FileRemover remover(objectPath);
  NEB_TRY(writeFile(objectPath, object));
  // The few functions of the C library that kernels call are found when `neb-run` loads them.
  if (llvm::sys::ExecuteAndWait(linker, {linker, "-shared", "-o", libraryPath, objectPath}) != 0)
    return systemFailure("{} could not write {}", linker, libraryPath);
  return {};
}

} // namespace neb::cpu
