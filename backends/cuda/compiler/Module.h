// The `gpu.module` of a cloud's kernels, and its way to PTX.
#pragma once

#include "backends/cuda/Arch.h"
#include "backends/cuda/compiler/Code.h"

#include <mlir/IR/BuiltinOps.h>

namespace neb::cuda {

class KernelModule {
public:
  struct Kernel {
    std::string name;
    int threads;
    int64_t sharedBytes;
    mlir::Operation *function;
  };
  struct Launch {
    size_t kernel;
    std::vector<Argument> arguments;
  };

  explicit KernelModule(mlir::MLIRContext *context);

  /// Adds the kernel that `write` writes, unless one has that code already.
  Launch add(llvm::StringRef kind, int threads, llvm::function_ref<void(Code &)> write);
  llvm::ArrayRef<Kernel> kernels() const { return all; }

  /// Uses up the kernels' code.
  Result<std::string> toPtx(const Arch &arch);

private:
  mlir::OwningOpRef<mlir::ModuleOp> module;
  mlir::Block *gpuModule;
  std::vector<Kernel> all;
  std::multimap<size_t, size_t> byHash;
};

} // namespace neb::cuda
