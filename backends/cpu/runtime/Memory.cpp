#include "backends/cpu/runtime/Memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace neb::cpu {
namespace {

class Pages final : public Allocation {
public:
  Pages(void *start, size_t bytes) : start(start), bytes(bytes) {}
  Pages(const Pages &) = delete;
  Pages &operator=(const Pages &) = delete;
  ~Pages() override { munmap(start, bytes); }

  DeviceAddress address() const override { return static_cast<DeviceAddress>(start); }

private:
  void *start;
  size_t bytes;
};

} // namespace

Result<std::unique_ptr<Allocation>> allocatePages(size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  void *start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED)
    return systemFailure("cannot allocate {} MiB: {}; use more micro-batches or more clouds",
                         bytes >> 20, std::strerror(errno));
  // Matrix products stride across far more small pages than the TLB holds. It is only advice.
  madvise(start, bytes, MADV_HUGEPAGE);
  return std::make_unique<Pages>(start, bytes);
}

} // namespace neb::cpu
