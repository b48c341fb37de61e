// From emitted kernels to a shared library.
#pragma once

#include "backends/cpu/Target.h"

#include <mlir/IR/BuiltinOps.h>

#include <filesystem>

namespace neb::cpu {

/// Lowers `kernels` in place, compiles them with LLVM and links them into `path`.
Status buildLibrary(mlir::ModuleOp kernels, const Target &target,
                    const std::filesystem::path &path);

} // namespace neb::cpu
