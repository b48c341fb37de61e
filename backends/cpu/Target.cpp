#include "backends/cpu/Target.h"

#include <fmt/ranges.h>

#include <vector>

namespace neb::cpu {

std::array<Target, 4> knownTargets() {
  bool v2 = false, v3 = false, v4 = false, arm = false;
#if defined(__x86_64__)
  v2 = __builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("popcnt");
  v3 = v2 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
       __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
  v4 = v3 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
       __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
       __builtin_cpu_supports("avx512cd");
#elif defined(__aarch64__)
  arm = true;
#endif
  return {{{"x86-64-v4", "AVX-512", "x86_64-unknown-linux-gnu", "x86-64-v4", 16, v4},
           {"x86-64-v3", "AVX2 and FMA", "x86_64-unknown-linux-gnu", "x86-64-v3", 8, v3},
           {"x86-64-v2", "SSE4.2", "x86_64-unknown-linux-gnu", "x86-64-v2", 4, v2},
           {"armv8-a", "64-bit Arm", "aarch64-unknown-linux-gnu", "generic", 4, arm}}};
}

Result<Target> findTarget(std::string_view name) {
  std::vector<std::string_view> names;
  bool isPortable = name == "portable";
  for (const Target &target : knownTargets()) {
    // Many rented machines lack AVX-512, and hardly any lacks AVX2.
    bool suits = target.runsHere && (name.empty() || (isPortable && target.name != "x86-64-v4"));
    if (suits || target.name == name)
      return target;
    names.push_back(target.name);
  }
  if (name.empty() || isPortable)
    return badInput("this processor runs none of the targets {}", fmt::join(names, ", "));
  return badInput("the cpu device has no target \"{}\"; choose one of {}, portable, or native "
                  "to build for this machine",
                  name, fmt::join(names, ", "));
}

} // namespace neb::cpu
