// The card's memory, with checks that hardware does not make.
#pragma once

#include "test/cuda/double/Ptx.h"

#include <unordered_map>

namespace neb::fake {

/// Device addresses are not the host's, so code that dereferences one crashes.
class GlobalMemory {
public:
  uint64_t allocate(size_t bytes);
  void free(uint64_t start);
  /// The host's copy of a range, which must lie within one allocation.
  std::byte *at(uint64_t address, size_t bytes);

  size_t usedBytes = 0;

private:
  std::map<uint64_t, std::vector<std::byte>> allocations;
  uint64_t next = uint64_t{0xdead} << 48;
};

/// Who makes an access. A block's `phase` counts its barriers.
struct Accessor {
  uint32_t block;
  uint32_t phase;
  uint32_t thread;
};

/// Finds two accesses to one byte, one of them a write, that nothing orders. So a kernel that
/// passes gives the same result in whatever order a GPU runs its blocks, warps and lanes.
class RaceDetector {
public:
  /// With `startsUndefined`, a byte must be written before it is read.
  explicit RaceDetector(bool startsUndefined) : startsUndefined(startsUndefined) {}

  /// The range is aligned to its size.
  void read(uint64_t address, size_t bytes, Accessor by);
  void write(uint64_t address, size_t bytes, Accessor by);

private:
  static constexpr uint32_t kNobody = UINT32_MAX, kSeveral = UINT32_MAX - 1;
  static constexpr size_t kPageBytes = 256;
  struct History {
    Accessor writer = {kNobody};
    Accessor readers = {kNobody}; ///< Of the latest phase, since the last write.
  };

  History *historyOf(uint64_t address);
  static bool precedes(Accessor earlier, Accessor later);

  bool startsUndefined;
  std::unordered_map<uint64_t, std::array<History, kPageBytes>> pages;
};

} // namespace neb::fake
