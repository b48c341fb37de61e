#include "backends/HostSpeed.h"

#include "backends/cpu/Target.h"
#include "backends/cpu/runtime/Gemm.h"
#include "backends/cpu/runtime/PanelGemm.h"

#include <cmath>
#include <ctime>
#include <future>
#include <vector>

namespace neb {
namespace {

constexpr double kSeconds = 0.5;

double threadSeconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

/// As in training, each product has weights of its own, which are not in the nearer caches.
double multiplyForAWhile(int lanes) {
  constexpr int64_t kRows = 256, kDepth = 384, kColumns = 1536, kWeights = 8;
  struct alignas(64) Workspace {
    std::byte bytes[cpu::kPanelWorkspaceBytes];
  };
  auto workspace = std::make_unique<Workspace>();
  cpu::Gemm multiply(lanes, workspace->bytes);
  std::vector<float> a(kRows * kDepth, 1), b(kWeights * kDepth * kColumns, 1), c(kRows * kColumns);
  auto run = [&](int64_t weight) {
    return multiply({kRows, kColumns, kDepth, cpu::Matrix{a.data(), kDepth, 1},
                     cpu::Matrix{b.data(), kColumns, 1}.from(weight % kWeights * kDepth, 0),
                     cpu::Matrix{c.data(), kColumns, 1}});
  };
  // The first product may have to generate its code.
  run(0);
  double start = threadSeconds();
  int64_t count = 0;
  while (run(++count) && threadSeconds() - start < kSeconds)
    continue;
  return 2.0 * kRows * kDepth * kColumns * count / (threadSeconds() - start);
}

} // namespace

double measureThreadFlops() {
  int lanes = cpu::findTarget("").value_or(cpu::Target{.lanes = 4}).lanes;
  std::future<double> other = std::async(std::launch::async, multiplyForAWhile, lanes);
  double own = multiplyForAWhile(lanes);
  return (own + other.get()) / 2;
}

} // namespace neb
