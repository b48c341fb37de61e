// Attention and its gradient, as graphs that cuDNN knows and runs as fused kernels.
#pragma once

#include "backends/cuda/Program.h"
#include "backends/cuda/runtime/DnnGraph.h"

namespace neb::cuda {

/// Whether `form` has each tensor that its kind needs, with four axes.
bool isSound(const format::AttentionForm &form);

/// The error says why cuDNN refuses. The graph takes its addresses in the order of the form's.
Result<std::unique_ptr<DnnGraph>> compileAttention(const DnnTarget &target,
                                                   const format::AttentionForm &form);

} // namespace neb::cuda
