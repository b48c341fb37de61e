#include "backends/Traits.h"

namespace neb::cpu {

static Traits describe(const DeviceTarget &target) {
  double threads = speedUpOf(target.threads);
  return {.rates = {threads * kNominalThreadFlops, threads * 19e9, 2e-6},
          .precision = target.precision == Precision::Tf32 ? Precision::Fp32 : target.precision,
          .isHost = true,
          .leastChunkPositions = 256,
          .skipsZeroTails = true,
          .widensWeights = true};
}

extern const Backend kBackend{.name = "cpu", .describe = describe};

} // namespace neb::cpu
