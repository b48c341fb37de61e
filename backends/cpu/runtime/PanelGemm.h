// Nebula's own matrix product, for where oneDNN's is slow or absent; Gemm.cpp chooses.
#pragma once

#include "backends/cpu/runtime/Matrix.h"

#include <span>

namespace neb::cpu {

/// One huge page, so that its parts share no sets of the cache by chance.
constexpr size_t kPanelWorkspaceBytes = size_t{2} << 20;

/// Runs on the calling thread, with vectors of `lanes` floats, which the processor must have. The
/// rows of `c` must be contiguous. Factors are widened a panel at a time, which changes no
/// product. Beside an `a` of bf16, a packed `b` is rounded to that. The products share their `a`,
/// which is copied once for all, and either all or none are in integers.
void multiplyByPanels(std::span<const Product> products, int lanes, std::byte *workspace);

} // namespace neb::cpu
