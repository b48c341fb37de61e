#include "backends/fusion/Codegen.h"

#include "backends/fusion/LowerToLlvm.h"

#include <llvm-c/Core.h>
#include <llvm-c/Transforms/PassBuilder.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/Instructions.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>

namespace neb::fusion {

static Result<std::unique_ptr<llvm::TargetMachine>> createMachine(const CodegenOptions &target) {
  llvm::InitializeAllTargets();
  llvm::InitializeAllTargetInfos();
  llvm::InitializeAllTargetMCs();
  llvm::InitializeAllAsmPrinters();
  llvm::Triple triple{llvm::StringRef(target.triple)};
  std::string error;
  const llvm::Target *backend = llvm::TargetRegistry::lookupTarget(triple, error);
  if (!backend)
    return systemFailure("the installed LLVM cannot build for {}: {}", target.processor, error);
  llvm::TargetOptions options;
  options.AllowFPOpFusion =
      target.fusesMultiplyAdds ? llvm::FPOpFusion::Fast : llvm::FPOpFusion::Strict;
  return std::unique_ptr<llvm::TargetMachine>(backend->createTargetMachine(
      triple, target.processor, target.features, options, llvm::Reloc::PIC_));
}

/// Kernels use assembly for what a warp's lanes must run as one. LLVM may copy any call that is not
/// convergent into both arms of a branch, and MLIR's op for assembly cannot say that it is.
static void keepAssemblyTogether(llvm::Module &module) {
  for (llvm::Function &function : module)
    for (llvm::Instruction &instruction : llvm::instructions(function))
      if (auto *call = llvm::dyn_cast<llvm::CallInst>(&instruction); call && call->isInlineAsm())
        call->setConvergent();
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

Result<std::string> generateCode(mlir::ModuleOp kernels, const CodegenOptions &options) {
  NEB_ASSIGN(std::unique_ptr<llvm::TargetMachine> machine, createMachine(options));
  llvm::LLVMContext context;
  std::unique_ptr<llvm::Module> module = lowerToLlvm(kernels, context);
  if (!module)
    return systemFailure("cannot lower the kernels; this is a fault in Nebula");
  module->setTargetTriple(machine->getTargetTriple());
  module->setDataLayout(machine->createDataLayout());
  for (llvm::Function &function : *module)
    if (!function.isDeclaration())
      for (const auto &[name, value] : options.functionAttributes)
        function.addFnAttr(name, value);
  keepAssemblyTogether(*module);
  NEB_TRY(optimize(*module, *machine));

  llvm::SmallString<0> object;
  llvm::raw_svector_ostream stream(object);
  llvm::legacy::PassManager passes;
  using enum llvm::CodeGenFileType;
  if (machine->addPassesToEmitFile(passes, stream, nullptr,
                                   options.writesAssembly ? AssemblyFile : ObjectFile))
    return systemFailure("the installed LLVM cannot write code for {}", options.processor);
  passes.run(*module);
  return std::string(object);
}

} // namespace neb::fusion
