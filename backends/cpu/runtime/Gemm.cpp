#include "backends/cpu/runtime/Gemm.h"

#include "backends/cpu/runtime/PanelGemm.h"

#include <algorithm>

namespace neb::cpu {

/// Up to this size of its shortest side, a product spends much of its time copying.
constexpr int64_t kShortSide = 128;
/// With fewer multiplications, calling a primitive costs more than bf16 saves.
constexpr int64_t kLeastPrimitiveWork = 1 << 20;
constexpr int kAvx2Lanes = 8;

static bool isTransposed(const Product &p) { return p.c.columnStride != 1 && p.n > 1; }

bool Gemm::suitsOneDnn(const Product &p) const {
  if (treatsRowsAlike)
    return false;
  if (p.a.isBf16() && p.b.isBf16())
    return p.alpha == 1 && p.m * p.n * p.k >= kLeastPrimitiveWork && hasBf16Instructions();
  // With AVX2 the panels match oneDNN on large products too, and they allocate nothing.
  return p.a.isF32() && p.b.isF32() && lanes != kAvx2Lanes &&
         std::min({p.m, p.n, p.k}) > kShortSide;
}

bool Gemm::multiplyAlone(const Product &p) {
  if (isTransposed(p))
    return multiplyAlone(p.transposed());
  if (!suitsOneDnn(p) || (p.a.isBf16() && !primitives.multiply(p))) {
    multiplyByPanels({&p, 1}, lanes, workspace);
    return true;
  }
  auto [k, a, b] = p.lowRank;
  return (p.a.isBf16() || multiplyByOneDnn(p)) &&
         (k == 0 || multiplyAlone({p.m, p.n, k, a, b, p.c, 1, /*adds=*/true}));
}

void Gemm::multiplyAnySize(const Product &p) { multiplyByPanels({&p, 1}, lanes, workspace); }

bool Gemm::multiply(std::span<const Product> products) {
  if (std::ranges::any_of(products, [&](auto &p) { return isTransposed(p) || suitsOneDnn(p); }))
    return std::ranges::all_of(products, [&](const Product &p) { return multiplyAlone(p); });
  multiplyByPanels(products, lanes, workspace);
  return true;
}

} // namespace neb::cpu
