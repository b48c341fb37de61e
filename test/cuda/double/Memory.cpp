#include "test/cuda/double/Memory.h"

namespace neb::fake {

uint64_t GlobalMemory::allocate(size_t bytes) {
  constexpr uint64_t kGap = 1 << 20;
  uint64_t start = next;
  // Fresh memory holds anything. These bytes are NaN in every float type.
  allocations[start].assign(bytes, std::byte{0xff});
  next += (bytes / kGap + 2) * kGap;
  usedBytes += bytes;
  return start;
}

void GlobalMemory::free(uint64_t start) {
  auto allocation = allocations.extract(start);
  if (!allocation)
    throw Fault("freeing what is no allocation");
  usedBytes -= allocation.mapped().size();
}

std::byte *GlobalMemory::at(uint64_t address, size_t bytes) {
  if (auto after = allocations.upper_bound(address); after != allocations.begin())
    if (auto &[start, contents] = *std::prev(after);
        bytes <= contents.size() && address - start <= contents.size() - bytes)
      return contents.data() + (address - start);
  throw Fault("an access outside every allocation");
}

RaceDetector::History *RaceDetector::historyOf(uint64_t address) {
  return &pages[address / kPageBytes][address % kPageBytes];
}

bool RaceDetector::precedes(Accessor earlier, Accessor later) {
  return earlier.block == kNobody ||
         (earlier.block == later.block &&
          (earlier.phase < later.phase || earlier.thread == later.thread));
}

void RaceDetector::read(uint64_t address, size_t bytes, Accessor by) {
  for (History *byte = historyOf(address), *end = byte + bytes; byte != end; ++byte) {
    if (startsUndefined && byte->writer.block == kNobody)
      throw Fault("a read of shared memory that nothing wrote");
    if (!precedes(byte->writer, by))
      throw Fault("a race: a read of what another thread wrote, with no barrier between");
    if (precedes(byte->readers, by))
      byte->readers = by;
    else if (byte->readers.block == by.block)
      byte->readers.thread = kSeveral;
    else
      byte->readers.block = kSeveral;
  }
}

void RaceDetector::write(uint64_t address, size_t bytes, Accessor by) {
  for (History *byte = historyOf(address), *end = byte + bytes; byte != end; ++byte) {
    if (!precedes(byte->writer, by) || !precedes(byte->readers, by))
      throw Fault("a race: a write to what another thread used, with no barrier between");
    *byte = {.writer = by};
  }
}

} // namespace neb::fake
