// From emitted kernels to LLVM's IR.
#pragma once

#include <mlir/IR/BuiltinOps.h>

#include <memory>

namespace llvm {
class LLVMContext;
class Module;
} // namespace llvm

namespace neb::fusion {

/// Lowers `kernels` in place, and translates them. Returns null after a diagnostic.
std::unique_ptr<llvm::Module> lowerToLlvm(mlir::ModuleOp kernels, llvm::LLVMContext &context);

} // namespace neb::fusion
