#include "backends/HostSpeed.h"

#include "backends/cpu/runtime/OneDnn.h"

#include <algorithm>
#include <cmath>
#include <ctime>
#include <utility>
#include <vector>

namespace neb {

static double threadSeconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

double measureThreadFlops() {
  constexpr int64_t kRows = 256, kDepth = 384, kColumns = 768;
  constexpr double kSeconds = 0.15;
  std::vector<float> a(kRows * kDepth, 1), b(kDepth * kColumns, 1), c(kRows * kColumns);
  double best = HUGE_VAL;
  for (double start = threadSeconds(), before = start; before - start < kSeconds;) {
    if (!cpu::multiplyByOneDnn({kRows,
                                kColumns,
                                kDepth,
                                cpu::Matrix{a.data(), kDepth, 1},
                                cpu::Matrix{b.data(), kColumns, 1},
                                {c.data(), kColumns, 1}}))
      break;
    double after = threadSeconds();
    best = std::min(best, after - std::exchange(before, after));
  }
  return 2.0 * kRows * kDepth * kColumns / best;
}

} // namespace neb
