#include "backends/cpu/runtime/Gemm.h"

#include "backends/cpu/runtime/PanelGemm.h"

#include <algorithm>

namespace neb::cpu {

/// Up to this size of its shortest side, a product spends much of its time copying.
constexpr int64_t kShortSide = 128;
/// With fewer multiplications, calling a primitive costs more than bf16 saves.
constexpr int64_t kLeastPrimitiveWork = 1 << 20;
constexpr int kAvx2Lanes = 8;

bool Gemm::operator()(const Product &p) {
  if (p.c.columnStride != 1 && p.n > 1)
    return (*this)(p.transposed());
  if (p.a.isBf16() && p.b.isBf16() && p.alpha == 1 && p.m * p.n * p.k >= kLeastPrimitiveWork &&
      hasBf16Instructions() && primitives.multiply(p))
    return true;
  // With AVX2 the panels match oneDNN on large products too, and they allocate nothing.
  if (p.a.isF32() && p.b.isF32() && lanes != kAvx2Lanes && std::min({p.m, p.n, p.k}) > kShortSide)
    return multiplyByOneDnn(p);
  multiplyByPanels(p, lanes, workspace);
  return true;
}

} // namespace neb::cpu
