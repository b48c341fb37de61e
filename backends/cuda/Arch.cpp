#include "backends/cuda/Arch.h"

#include <string>

namespace neb::cuda {

/// Attention needs the TF32 tensor cores of sm_80, and the runtime needs cuBLAS 12.
constexpr Arch kArchs[] = {{"sm_80", 80, 70, 12000},   {"sm_86", 86, 71, 12000},
                           {"sm_89", 89, 78, 12000},   {"sm_90", 90, 78, 12000},
                           {"sm_100", 100, 86, 12080}, {"sm_120", 120, 87, 12080}};

Result<Arch> findArch(std::string_view name) {
  std::string names;
  for (const Arch &arch : kArchs) {
    if (arch.name == name)
      return arch;
    names += fmt::format("{}{}", names.empty() ? "" : ", ", arch.name);
  }
  return badInput("the cuda device has no arch \"{}\"; choose one of {}, each of which also runs "
                  "on later cards",
                  name, names);
}

Result<Arch> bestArchFor(int capability) {
  for (size_t index = std::size(kArchs); index > 0; --index)
    if (kArchs[index - 1].capability <= capability)
      return kArchs[index - 1];
  return badInput("Nebula needs a GPU of {} (Ampere) or later", kArchs[0].name);
}

} // namespace neb::cuda
