// Splits a kernel into what its code depends on and what it is told at run time. The less the
// code knows, the more layers and buckets share it.
#pragma once

#include "backends/fusion/Kernel.h"

#include <string>

namespace neb::cpu {

/// An addressing takes these parameters, followed by a size and a stride for each run of rows.
enum AddressingParameter : uint8_t { kOffset, kColumnStride, kRowRuns };

struct Interface {
  /// Where one instruction finds its run-time values, or -1.
  struct Slots {
    int operand = -1;
    int firstParameter = -1;
  };

  Interface(const fusion::Kernel &kernel, int lanes);

  int lanes;
  bool hasTail;          ///< Whether rows end in a partial vector.
  std::string signature; ///< Kernels with equal signatures can share their code.
  std::vector<Slots> slots;
  std::vector<fusion::Place> operands;
  std::vector<int64_t> parameters;
  std::vector<fusion::Place> columnSums; ///< Where the sum over each task buffer goes.

private:
  void addAddressing(const fusion::Addressing &addressing, Slots &slot);
};

} // namespace neb::cpu
