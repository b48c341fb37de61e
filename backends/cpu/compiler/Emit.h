// Writes a kernel as explicit vector loops.
//
// It does not go through `linalg`: a kernel with dependent reductions and several results is no
// single `linalg.generic`, and tiling and fusing them again would only recover these same loops.
#pragma once

#include "backends/cpu/compiler/Interface.h"
#include "backends/fusion/RowPasses.h"

namespace neb::cpu {

using fusion::RowPasses;

/// Loads the dialects that `emitKernel` writes.
void loadKernelDialects(mlir::MLIRContext &context);

/// Adds a `KernelFunction` (see Program.h) of that name to `module`.
void emitKernel(mlir::ModuleOp module, llvm::StringRef name, const fusion::Kernel &kernel,
                const Interface &interface, const RowPasses &passes);

} // namespace neb::cpu
