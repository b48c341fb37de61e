// How replicas share out a tensor.
#pragma once

#include <cstdint>

namespace neb {

/// The tensor is taken flat, padded with zeros, and cut into a slice of this length for each
/// replica. Slices of any type then start at a multiple of 64 bytes.
constexpr int64_t sliceElements(int64_t elements, int64_t replicas) {
  constexpr int64_t kUnit = 64;
  return (elements + replicas * kUnit - 1) / (replicas * kUnit) * kUnit;
}

} // namespace neb
