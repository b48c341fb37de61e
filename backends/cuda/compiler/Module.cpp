#include "backends/cuda/compiler/Module.h"

#include "backends/fusion/Codegen.h"

#include <mlir/Conversion/ArithToLLVM/ArithToLLVM.h>
#include <mlir/Conversion/GPUToNVVM/GPUToNVVMPass.h>
#include <mlir/Conversion/LLVMCommon/TypeConverter.h>
#include <mlir/Dialect/Arith/IR/Arith.h>
#include <mlir/Dialect/GPU/IR/GPUDialect.h>
#include <mlir/Dialect/LLVMIR/LLVMDialect.h>
#include <mlir/Dialect/Math/IR/Math.h>
#include <mlir/Dialect/SCF/IR/SCF.h>
#include <mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h>
#include <mlir/Transforms/DialectConversion.h>

namespace neb::cuda {

namespace gpu = mlir::gpu;
namespace LLVM = mlir::LLVM;
using mlir::OperationEquivalence;

KernelModule::KernelModule(mlir::MLIRContext *context)
    : module(mlir::ModuleOp::create(mlir::UnknownLoc::get(context))) {
  context->loadDialect<mlir::arith::ArithDialect, gpu::GPUDialect, LLVM::LLVMDialect,
                       mlir::math::MathDialect, mlir::scf::SCFDialect>();
  // By name, since NVVM's own header takes long to compile.
  mlir::registerNVVMDialectTranslation(*context);
  context->getOrLoadDialect("nvvm");

  auto builder = mlir::ImplicitLocOpBuilder::atBlockEnd(module->getLoc(), module->getBody());
  gpuModule = gpu::GPUModuleOp::create(builder, "kernels").getBody();
  builder.setInsertionPointToEnd(gpuModule);
  // An external array of no length takes the size that each launch gives it.
  LLVM::GlobalOp::create(builder, LLVM::LLVMArrayType::get(builder.getI8Type(), 0),
                         /*isConstant=*/false, LLVM::Linkage::External, Code::kSharedMemory,
                         mlir::Attribute(), /*alignment=*/16, Code::kSharedSpace);
}

static size_t hashOf(mlir::Region &code) {
  llvm::hash_code hash = 0;
  code.walk([&](mlir::Operation *op) {
    hash = llvm::hash_combine(
        hash, OperationEquivalence::computeHash(op, OperationEquivalence::ignoreHashValue,
                                                OperationEquivalence::ignoreHashValue,
                                                OperationEquivalence::IgnoreLocations));
  });
  return hash;
}

KernelModule::Launch KernelModule::add(llvm::StringRef kind, int threads,
                                       llvm::function_ref<void(Code &)> write) {
  auto builder = mlir::ImplicitLocOpBuilder::atBlockEnd(module->getLoc(), gpuModule);
  std::string name = fmt::format("neb_{}_{}", std::string_view(kind), all.size());
  auto function = gpu::GPUFuncOp::create(builder, name, builder.getFunctionType({}, {}));
  mlir::Block &body = function.getBody().front();
  Code code(body, builder.getContext(), threads);
  write(code);
  builder.setInsertionPointToEnd(&body);
  gpu::ReturnOp::create(builder);

  size_t hash = hashOf(function.getBody());
  for (auto [first, last] = byHash.equal_range(hash); first != last; ++first) {
    const Kernel &other = all[first->second];
    if (other.threads == threads && other.sharedBytes == code.sharedBytes &&
        OperationEquivalence::isRegionEquivalentTo(&other.function->getRegion(0),
                                                   &function.getBody(),
                                                   OperationEquivalence::IgnoreLocations)) {
      function.erase();
      return {first->second, std::move(code.arguments)};
    }
  }
  function.setFunctionType(builder.getFunctionType(body.getArgumentTypes(), {}));
  function->setAttr(gpu::GPUDialect::getKernelFuncAttrName(), builder.getUnitAttr());
  // This becomes `.maxntid`, which holds the kernel to the registers that its block can have.
  function.setKnownBlockSize(llvm::ArrayRef<int32_t>{threads, 1, 1});
  byHash.emplace(hash, all.size());
  all.push_back({name, threads, code.sharedBytes, function});
  return {all.size() - 1, std::move(code.arguments)};
}

/// Lowers the `gpu` dialect alone. `convert-gpu-to-nvvm` would also turn arithmetic into calls of
/// libdevice, which only the CUDA toolkit has.
static mlir::LogicalResult lowerToNvvm(mlir::Operation *gpuModule) {
  mlir::MLIRContext *context = gpuModule->getContext();
  mlir::LLVMTypeConverter converter(context);
  mlir::configureGpuToNVVMTypeConverter(converter);
  mlir::RewritePatternSet patterns(context);
  mlir::populateGpuToNVVMConversionPatterns(converter, patterns);
  mlir::arith::populateArithToLLVMConversionPatterns(converter, patterns);
  mlir::ConversionTarget target(*context);
  target.markUnknownOpDynamicallyLegal([](mlir::Operation *) { return true; });
  target.addIllegalDialect<gpu::GPUDialect>();
  target.addIllegalOp<mlir::arith::IndexCastOp>();
  target.addLegalOp<gpu::GPUModuleOp>();
  return mlir::applyPartialConversion(gpuModule, target, std::move(patterns));
}

Result<std::string> KernelModule::toPtx(const Arch &arch) {
  if (failed(lowerToNvvm(gpuModule->getParentOp())))
    return systemFailure("cannot lower the kernels to NVVM; this is a fault in Nebula");
  module->getBody()->getOperations().splice(module->end(), gpuModule->getOperations());
  gpuModule->getParentOp()->erase();
  // Every product and sum keeps its own rounding, which also forbids the driver to fuse them. So
  // the numbers do not depend on the driver's version.
  return fusion::generateCode(*module, {.triple = "nvptx64-nvidia-cuda",
                                        .processor = std::string(arch.name),
                                        .features = fmt::format("+ptx{}", arch.ptxVersion),
                                        .fusesMultiplyAdds = false,
                                        .writesAssembly = true});
}

} // namespace neb::cuda
