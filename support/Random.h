// The counter-based generator behind dropout. Every backend computes exactly this, so a run does
// not depend on its device, its micro-batches or its buckets.
#pragma once

#include <cstdint>

namespace neb {

/// The constants of Chris Wellons's `lowbias32` integer hash, and 2^32 over the golden ratio.
constexpr uint32_t kMixFirst = 0x7feb352dU;
constexpr uint32_t kMixSecond = 0x846ca68bU;
constexpr uint32_t kCounterStep = 0x9e3779b9U;

/// The key that `counter` selects under `key`. Chain it once for each coordinate.
constexpr uint32_t deriveKey(uint32_t key, uint32_t counter) {
  uint32_t bits = key + (counter + 1) * kCounterStep;
  bits = (bits ^ (bits >> 16)) * kMixFirst;
  bits = (bits ^ (bits >> 15)) * kMixSecond;
  return bits ^ (bits >> 16);
}

/// The key of the row at position `row` of step `step`'s batch, before any sorting.
constexpr uint32_t rowKey(uint64_t seed, uint32_t step, uint32_t row) {
  uint32_t key = deriveKey(deriveKey(0, seed >> 32), static_cast<uint32_t>(seed));
  return deriveKey(deriveKey(key, step), row);
}

/// Dropout drops an element whose key is below this. `rate` is in [0, 1).
constexpr uint32_t dropThreshold(double rate) { return static_cast<uint32_t>(rate * 0x1p32); }

} // namespace neb
