#include "backends/cuda/runtime/Gpu.h"

#include "support/Units.h"

#include <algorithm>
#include <array>
#include <bit>
#include <thread>

namespace neb::cuda {

class Gpu::Memory final : public Allocation {
public:
  Memory(std::shared_ptr<Gpu> gpu, api::Pointer start) : gpu(std::move(gpu)), start(start) {}
  Memory(const Memory &) = delete;
  ~Memory() override {
    // An upload may still be on its way here.
    if (gpu->enter() && gpu->driver.cuStreamSynchronize(gpu->copies.get()) == 0)
      gpu->driver.cuMemFree(start);
  }

  DeviceAddress address() const override { return std::bit_cast<DeviceAddress>(start); }

private:
  std::shared_ptr<Gpu> gpu;
  api::Pointer start;
};

Result<std::shared_ptr<Gpu>> Gpu::open(const Arch &arch, int rank) {
  NEB_ASSIGN(api::DriverFunctions driver, loadDriver(arch.leastDriver));
  auto gpu = std::make_shared<Gpu>(driver);
  NEB_TRY(gpu->selectCard(arch, rank));
  NEB_TRY(gpu->prepareCopies());
  return gpu;
}

Gpu::~Gpu() {
  if (!context)
    return;
  if (enter() && copies)
    driver.cuStreamSynchronize(copies.get());
  uploaded.reset();
  copied.clear();
  staging.reset();
  copies.reset();
  driver.cuDevicePrimaryCtxRelease(card);
}

Status Gpu::selectCard(const Arch &arch, int rank) {
  constexpr std::string_view kDoing = "find the GPU";
  int cards = 0, major = 0, minor = 0;
  std::array<char, 256> text{};
  NEB_TRY(check(driver.cuDeviceGetCount(&cards), kDoing));
  NEB_TRY(check(driver.cuDeviceGet(&card, rank % std::max(cards, 1)), kDoing));
  NEB_TRY(check(driver.cuDeviceGetName(text.data(), text.size() - 1, card), kDoing));
  NEB_TRY(check(driver.cuDeviceGetAttribute(&major, api::kCapabilityMajor, card), kDoing));
  NEB_TRY(check(driver.cuDeviceGetAttribute(&minor, api::kCapabilityMinor, card), kDoing));
  name = text.data();
  if (int capability = 10 * major + minor; capability < arch.capability) {
    Result<Arch> best = bestArchFor(capability);
    return badInput(
        "the bundle was compiled for {}, but the GPU ({}) is sm_{}; {}", arch.name, name,
        capability,
        best ? fmt::format("give this cloud `arch = \"{}\"` in the job and compile again",
                           best->name)
             : best.error().message);
  }
  // cuBLAS and NCCL are built on CUDA's runtime, which works in the primary context.
  NEB_TRY(check(driver.cuDevicePrimaryCtxRetain(&context, card), "open a context"));
  return enter();
}

Result<Owned<api::Stream>> Gpu::createStream() const {
  api::Stream stream = nullptr;
  NEB_TRY(check(driver.cuStreamCreate(&stream, api::kNonBlocking), "create a stream"));
  return Owned<api::Stream>(stream, driver.cuStreamDestroy);
}

Status Gpu::prepareCopies() {
  NEB_ASSIGN(copies, createStream());
  void *pinned = nullptr;
  if (driver.cuMemHostAlloc(&pinned, kSlots * kSlotBytes, 0) != 0)
    return systemFailure("cannot pin {} of this machine's memory for copies to the GPU",
                         formatBytes(kSlots * kSlotBytes));
  staging = {pinned, driver.cuMemFreeHost};
  for (size_t index = 0; index <= kSlots; ++index) {
    api::Event event = nullptr;
    NEB_TRY(check(driver.cuEventCreate(&event, api::kWithoutTiming), "create an event"));
    copied.emplace_back(event, driver.cuEventDestroy);
  }
  uploaded = std::move(copied.back());
  copied.pop_back();
  return {};
}

Result<std::unique_ptr<Allocation>> Gpu::allocate(size_t bytes) {
  constexpr std::string_view kDoing = "allocate memory";
  NEB_TRY(enter());
  api::Pointer start = 0;
  bytes = std::max<size_t>(bytes, 1);
  int result = driver.cuMemAlloc(&start, bytes);
  if (size_t free = 0, total = 0;
      result == api::kOutOfMemory && driver.cuMemGetInfo(&free, &total) == 0)
    return systemFailure("too little memory on the GPU ({}): {} more is needed, and {} of its {} "
                         "is free; use more micro-batches, or state this cloud's `memory` in the "
                         "job and compile again",
                         name, formatBytes(bytes), formatBytes(free), formatBytes(total));
  NEB_TRY(check(result, kDoing));
  auto memory = std::make_unique<Memory>(shared_from_this(), start);
  measurePeak();
  std::lock_guard lock(mutex);
  NEB_TRY(check(driver.cuMemsetD8Async(start, 0, bytes, copies.get()), kDoing));
  NEB_TRY(check(driver.cuEventRecord(uploaded.get(), copies.get()), kDoing));
  return memory;
}

uint64_t Gpu::measurePeak() {
  size_t free = 0, total = 0;
  if (enter() && driver.cuMemGetInfo(&free, &total) == 0)
    for (uint64_t known = peakBytes;
         known < total - free && !peakBytes.compare_exchange_weak(known, total - free);) {
    }
  return peakBytes;
}

/// It takes no place in the queue, where it would hold up a collective that a peer has started.
std::unique_lock<std::shared_mutex> Gpu::excludeCollectives() {
  std::unique_lock lock(loading, std::defer_lock);
  while (!lock.try_lock())
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return lock;
}

Status Gpu::upload(std::span<const std::byte> source, DeviceAddress target) {
  constexpr std::string_view kDoing = "copy to the GPU";
  NEB_TRY(enter());
  std::lock_guard lock(mutex);
  for (size_t done = 0; done < source.size(); done += kSlotBytes, ++nextSlot) {
    size_t bytes = std::min(kSlotBytes, source.size() - done);
    NEB_TRY(check(driver.cuEventSynchronize(eventOf(nextSlot)), kDoing));
    std::copy_n(source.data() + done, bytes, slot(nextSlot));
    NEB_TRY(check(
        driver.cuMemcpyHtoDAsync(pointerOf(target) + done, slot(nextSlot), bytes, copies.get()),
        kDoing));
    NEB_TRY(check(driver.cuEventRecord(eventOf(nextSlot), copies.get()), kDoing));
  }
  return check(driver.cuEventRecord(uploaded.get(), copies.get()), kDoing);
}

/// The stream's order keeps these copies behind the uploads that used their slots or their source.
Status Gpu::download(DeviceAddress source, std::span<std::byte> target) {
  constexpr std::string_view kDoing = "copy from the GPU";
  NEB_TRY(enter());
  std::lock_guard lock(mutex);
  size_t pieces = (target.size() + kSlotBytes - 1) / kSlotBytes;
  auto bytesOf = [&](size_t piece) {
    return std::min(kSlotBytes, target.size() - piece * kSlotBytes);
  };
  for (size_t piece = 0, started = 0; piece < pieces; ++piece) {
    for (; started < std::min(pieces, piece + kSlots); ++started) {
      NEB_TRY(
          check(driver.cuMemcpyDtoHAsync(slot(started), pointerOf(source) + started * kSlotBytes,
                                         bytesOf(started), copies.get()),
                kDoing));
      NEB_TRY(check(driver.cuEventRecord(eventOf(started), copies.get()), kDoing));
    }
    NEB_TRY(check(driver.cuEventSynchronize(eventOf(piece)), kDoing));
    std::copy_n(slot(piece), bytesOf(piece), target.data() + piece * kSlotBytes);
  }
  return {};
}

/// Without the lock, so that a stage need not wait for a checkpoint's download. The driver takes
/// the event's latest record, which is at least that of every call that has returned.
Status Gpu::awaitUploads(api::Stream stream) {
  return check(driver.cuStreamWaitEvent(stream, uploaded.get(), 0), "wait for uploads");
}

} // namespace neb::cuda
