#include "backends/fusion/LowerToLlvm.h"

#include <llvm/IR/Module.h>
#include <mlir/Conversion/ArithToLLVM/ArithToLLVM.h>
#include <mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h>
#include <mlir/Conversion/LLVMCommon/ConversionTarget.h>
#include <mlir/Conversion/LLVMCommon/TypeConverter.h>
#include <mlir/Conversion/MathToLLVM/MathToLLVM.h>
#include <mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h>
#include <mlir/Conversion/UBToLLVM/UBToLLVM.h>
#include <mlir/Conversion/VectorToLLVM/ConvertVectorToLLVM.h>
#include <mlir/Dialect/ControlFlow/IR/ControlFlow.h>
#include <mlir/Dialect/LLVMIR/LLVMDialect.h>
#include <mlir/Dialect/Math/IR/Math.h>
#include <mlir/Dialect/Math/Transforms/Passes.h>
#include <mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h>
#include <mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h>
#include <mlir/Target/LLVMIR/Export.h>
#include <mlir/Transforms/DialectConversion.h>
#include <mlir/Transforms/GreedyPatternRewriteDriver.h>

namespace neb::fusion {

/// Polynomials need not round as a fused multiply-add does, which is a slow call where the target
/// has none.
static mlir::LogicalResult relaxFma(mlir::math::FmaOp op, mlir::PatternRewriter &rewriter) {
  rewriter.replaceOpWithNewOp<mlir::LLVM::FMulAddOp>(op, op.getA(), op.getB(), op.getC());
  return mlir::success();
}

/// `sin`, `cos` and `pow` stay calls of the C library. They are rare, and the polynomials lose
/// digits at the large angles of rotary embeddings.
static mlir::LogicalResult approximateFunctions(mlir::ModuleOp kernels) {
  mlir::RewritePatternSet patterns(kernels.getContext());
  mlir::populateMathPolynomialApproximationPatterns(patterns, [](llvm::StringRef name) {
    return llvm::is_contained<llvm::StringRef>(
        {"math.exp", "math.expm1", "math.log", "math.log1p", "math.tanh"}, name);
  });
  patterns.add(relaxFma);
  return mlir::applyPatternsGreedily(kernels, std::move(patterns));
}

static mlir::LogicalResult convertDialects(mlir::ModuleOp kernels) {
  mlir::MLIRContext *context = kernels.getContext();
  context->loadDialect<mlir::cf::ControlFlowDialect>();
  mlir::LLVMTypeConverter converter(context);
  mlir::RewritePatternSet patterns(context);
  mlir::populateSCFToControlFlowConversionPatterns(patterns);
  mlir::cf::populateControlFlowToLLVMConversionPatterns(converter, patterns);
  mlir::arith::populateArithToLLVMConversionPatterns(converter, patterns);
  mlir::populateMathToLLVMConversionPatterns(converter, patterns);
  mlir::populateVectorToLLVMConversionPatterns(converter, patterns);
  mlir::ub::populateUBToLLVMConversionPatterns(converter, patterns);
  mlir::LLVMConversionTarget target(*context);
  target.addLegalOp<mlir::ModuleOp>();
  target.addLegalDialect("nvvm"); // It goes to LLVM's IR as it is.
  return mlir::applyFullConversion(kernels, target, std::move(patterns));
}

std::unique_ptr<llvm::Module> lowerToLlvm(mlir::ModuleOp kernels, llvm::LLVMContext &context) {
  if (failed(approximateFunctions(kernels)) || failed(convertDialects(kernels)))
    return nullptr;
  mlir::registerBuiltinDialectTranslation(*kernels.getContext());
  mlir::registerLLVMDialectTranslation(*kernels.getContext());
  return mlir::translateModuleToLLVMIR(kernels, context, "kernels");
}

} // namespace neb::fusion
