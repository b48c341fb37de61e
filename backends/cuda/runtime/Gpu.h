// One card: its context, its memory, and copies between that and the host.
#pragma once

#include "backends/cuda/Arch.h"
#include "backends/cuda/runtime/Libraries.h"
#include "runtime/device/Device.h"

#include <atomic>
#include <mutex>
#include <shared_mutex>
#include <vector>

namespace neb::cuda {

/// A handle with the function of its library that destroys it.
template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, int (*)(Handle)>;

inline api::Pointer pointerOf(DeviceAddress address) {
  return reinterpret_cast<uintptr_t>(address);
}

/// Any thread may call it. Whatever holds handles of its context must hold it too, and `enter` it
/// before using or destroying them.
class Gpu : public std::enable_shared_from_this<Gpu> {
public:
  /// Takes card `rank`, counted round those that are visible, if it can run `arch`.
  static Result<std::shared_ptr<Gpu>> open(const Arch &arch, int rank);
  explicit Gpu(const api::DriverFunctions &driver) : driver(driver) {}
  Gpu(const Gpu &) = delete;
  ~Gpu();

  /// Makes the context that of the calling thread.
  Status enter() const { return check(driver.cuCtxSetCurrent(context), "select the GPU"); }
  Status check(int result, std::string_view doing) const {
    return cuda::check(driver, result, doing);
  }
  /// A stream that waits for no other of its own accord.
  Result<Owned<api::Stream>> createStream() const;

  /// `allocate` and `upload` return before the card has done its part.
  Result<std::unique_ptr<Allocation>> allocate(size_t bytes);
  Status upload(std::span<const std::byte> source, DeviceAddress target);
  Status download(DeviceAddress source, std::span<std::byte> target);
  /// Holds later work on `stream` back until the card has done those parts.
  Status awaitUploads(api::Stream stream);

  /// The most of the card's memory that has been in use, by anyone, after an allocation or now.
  uint64_t measurePeak();

  /// Loading a kernel waits for all that run, and holds up new ones. A collective's kernel runs
  /// until its peers start theirs, so the two at once could wait for each other for ever.
  std::unique_lock<std::shared_mutex> excludeCollectives();
  std::shared_lock<std::shared_mutex> excludeLoading() { return std::shared_lock(loading); }

  const api::DriverFunctions driver;

private:
  class Memory;

  /// The card copies from and to pinned memory while the host fills or empties other slots of it.
  static constexpr size_t kSlots = 8, kSlotBytes = 1 << 20;

  Status selectCard(const Arch &arch, int rank);
  Status prepareCopies();
  std::byte *slot(size_t index) const {
    return static_cast<std::byte *>(staging.get()) + index % kSlots * kSlotBytes;
  }
  api::Event eventOf(size_t slot) const { return copied[slot % kSlots].get(); }

  int card = 0;
  std::string name;
  api::Context context = nullptr;

  std::atomic<uint64_t> peakBytes = 0;
  std::shared_mutex loading;

  std::mutex mutex; ///< Guards the slots, and the order of copies and their events.
  Owned<api::Stream> copies{nullptr, nullptr};
  Owned<void *> staging{nullptr, nullptr};
  std::vector<Owned<api::Event>> copied; ///< The last copy of each slot.
  Owned<api::Event> uploaded{nullptr, nullptr};
  size_t nextSlot = 0;
};

} // namespace neb::cuda
