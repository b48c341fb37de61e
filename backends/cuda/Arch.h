// The generations of GPU that kernels are built for. PTX for one also runs on every later one.
#pragma once

#include "support/Error.h"

#include <string_view>

namespace neb::cuda {

struct Arch {
  std::string_view name;
  int capability;  ///< 90 stands for compute capability 9.0.
  int ptxVersion;  ///< The oldest that knows this generation; 78 stands for 7.8.
  int leastDriver; ///< As `cuDriverGetVersion` gives it; 12080 stands for CUDA 12.8.
};

Result<Arch> findArch(std::string_view name);

/// The latest generation whose kernels run on a card of that compute capability.
Result<Arch> bestArchFor(int capability);

} // namespace neb::cuda
