// Runs a kernel's PTX over its grid.
#pragma once

#include "test/cuda/double/Memory.h"

namespace neb::fake {

struct Launch {
  const Kernel *kernel;
  unsigned blocks;
  unsigned threads;
  unsigned sharedBytes;
  std::vector<uint64_t> arguments;
};

/// Throws a `Fault` for an access that is out of bounds, misaligned or part of a race, and for a
/// barrier, shuffle or matrix product that not all of its threads reach.
void runGrid(const Launch &launch, GlobalMemory &memory);

} // namespace neb::fake
