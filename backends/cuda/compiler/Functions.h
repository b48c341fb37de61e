// The functions that the CPU backend takes from the C library, which a GPU lacks. They are rare in
// models, so they work in f64 and are good to the last place or so, for every argument.
#pragma once

#include "backends/cuda/compiler/Code.h"

namespace neb::cuda {

/// As `Code::map`, for every function.
Reg mapOnGpu(Code &code, fusion::Function function, const Regs &operands, mlir::Type from,
             mlir::Type to);

} // namespace neb::cuda
