// What PTX's instructions compute, after NVIDIA's "Parallel Thread Execution ISA".
#pragma once

#include "test/cuda/double/Ptx.h"

#include <bit>
#include <cmath>

namespace neb::fake {

constexpr int kLanes = 32;
/// One register of each lane of a warp. Bits beyond the register's width mean nothing.
using Lanes = std::array<uint64_t, kLanes>;

/// Calls `visit` for each lane of a mask.
template <typename Visit>
void forEachLane(uint32_t mask, Visit visit) {
  for (; mask != 0; mask &= mask - 1)
    visit(std::countr_zero(mask));
}

/// The low bits, with their sign if the type has one.
inline uint64_t extend(uint64_t bits, Type type) {
  int spare = 64 - type.bits;
  return type.kind == 's' ? static_cast<uint64_t>(static_cast<int64_t>(bits << spare) >> spare)
                          : bits << spare >> spare;
}

/// To the nearest of ten bits after the point, and ties away from zero.
float roundToTf32(float value);
/// The bits of the nearest bf16, and of the even one in a tie.
inline uint32_t roundToBf16(float value) {
  auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/// Any instruction that involves no memory and no other lane.
void compute(const Instruction &instruction, Lanes *registers, uint32_t mask);
/// `shfl` or `mma`, of a whole warp.
void computeTogether(const Instruction &instruction, Lanes *registers);

} // namespace neb::fake
