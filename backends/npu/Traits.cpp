#include "backends/Traits.h"

namespace neb::npu {

/// OpenVINO chooses the precision and plans the memory. The host takes the SVDs.
static Traits describe(const DeviceTarget &) {
  return {.rates = {2e12, 40e9, 5e-6},
          .microBatchFactor = 32,
          .holdsScores = true,
          .svdSeconds = [](const SvdSize &svd) { return svd.flops() / kNominalThreadFlops; }};
}

extern const Backend kBackend{"npu", "npu_target", "NPU", describe};

} // namespace neb::npu
