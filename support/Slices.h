// How replicas share out a tensor.
#pragma once

#include <cstdint>

namespace neb {

constexpr int64_t kSliceUnit = 64;

/// The tensor is taken flat, padded with zeros, and cut into a slice of this length for each
/// replica. Slices of any type then start at a multiple of 64 bytes.
constexpr int64_t sliceElements(int64_t elements, int64_t replicas, int64_t unit = kSliceUnit) {
  return (elements + replicas * unit - 1) / (replicas * unit) * unit;
}

} // namespace neb
