// The communicator does not block, so that every wait is ours and can have a deadline.
#include "backends/cuda/runtime/Nccl.h"

#include "support/Units.h"

#include <algorithm>
#include <thread>

namespace neb::cuda {
namespace {

/// The ranks start a collective together, so only a fault takes this long.
Seconds findDeadline() {
  const char *text = std::getenv("NEBULA_NCCL_TIMEOUT");
  return parseSeconds(text ? text : "").value_or(Seconds(300));
}

class NcclCollectives final : public CardCollectives {
public:
  NcclCollectives(std::shared_ptr<Gpu> gpu, const api::NcclFunctions &nccl,
                  const DeviceGroup &group)
      : gpu(std::move(gpu)), nccl(nccl), member(group.member), members(group.members) {}
  ~NcclCollectives() override { static_cast<void>(gpu->enter()); }

  Status join(const api::UniqueId &id) {
    NEB_TRY(gpu->enter());
    NEB_ASSIGN(stream, gpu->createStream());
    api::Communicator joined = nullptr;
    api::NcclConfig config;
    int result = nccl.ncclCommInitRankConfig(&joined, members, id, member, &config);
    // Nothing is under way between calls, and aborting does not wait for a member that has died.
    communicator = {joined, nccl.ncclCommAbort};
    NEB_TRY(check(result));
    NEB_TRY(await("join the other ranks", [] { return true; }));

    NEB_ASSIGN(std::unique_ptr<Allocation> zeros, gpu->allocate(members * sizeof(float)));
    DeviceRange tensor[] = {{zeros->address(), members * sizeof(float)}};
    NEB_TRY(allReduce(tensor));
    NEB_TRY(allGather(tensor));
    return broadcast(tensor);
  }

  Status allReduce(std::span<const DeviceRange> tensors) override {
    return together(tensors, [&](const DeviceRange &tensor) {
      return nccl.ncclAllReduce(tensor.start, tensor.start, tensor.bytes / sizeof(float),
                                api::kNcclF32, api::kNcclSum, communicator.get(), stream.get());
    });
  }

  Status allGather(std::span<const DeviceRange> tensors) override {
    return together(tensors, [&](const DeviceRange &tensor) {
      size_t slice = tensor.bytes / members;
      return nccl.ncclAllGather(tensor.start + member * slice, tensor.start, slice, api::kNcclBytes,
                                communicator.get(), stream.get());
    });
  }

  Status broadcast(std::span<const DeviceRange> tensors) override {
    return together(tensors, [&](const DeviceRange &tensor) {
      return nccl.ncclBroadcast(tensor.start, tensor.start, tensor.bytes, api::kNcclBytes,
                                /*root=*/0, communicator.get(), stream.get());
    });
  }

private:
  Status check(int result) const {
    if (result == 0 || result == api::kNcclInProgress)
      return {};
    return systemFailure("NCCL failed: {} ({}); {}", nccl.ncclGetErrorString(result),
                         nccl.ncclGetLastError(communicator.get()),
                         result == api::kNcclInvalidUsage ? "each rank needs a GPU of its own"
                                                          : "NCCL_DEBUG=WARN shows the cause");
  }

  using Start = std::function<int(const DeviceRange &)>;

  Status together(std::span<const DeviceRange> tensors, const Start &start) {
    if (!communicator)
      return systemFailure("NCCL has failed before");
    NEB_TRY(gpu->enter());
    std::shared_lock noLoading = gpu->excludeLoading();
    Status status = runGroup(tensors, start);
    // Only an abort ends the kernel that a failure leaves behind. Freeing any memory waits for it.
    if (!status)
      communicator.reset();
    return status;
  }

  /// A group becomes one launch, on a stream of its own that overlaps the stages.
  Status runGroup(std::span<const DeviceRange> tensors, const Start &start) {
    NEB_TRY(gpu->awaitUploads(stream.get()));
    NEB_TRY(check(nccl.ncclGroupStart()));
    Status started;
    for (const DeviceRange &tensor : tensors)
      if (started && tensor.bytes > 0)
        started = check(start(tensor));
    int ended = nccl.ncclGroupEnd(), state = 0;
    NEB_TRY(started);
    NEB_TRY(check(ended));
    NEB_TRY(await("hear from the other ranks", [&] {
      return (state = gpu->driver.cuStreamQuery(stream.get())) != api::kNotReady;
    }));
    return gpu->check(state, "run NCCL");
  }

  /// Waits until NCCL has done its part on the host, and then until `isDone`. A long pause between
  /// two looks counts as a short one, so that a job which is suspended whole lives on.
  Status await(std::string_view doing, const std::function<bool()> &isDone) const {
    auto last = std::chrono::steady_clock::now();
    for (Seconds waited{}; waited < deadline; std::this_thread::yield()) {
      int state = 0;
      NEB_TRY(check(nccl.ncclCommGetAsyncError(communicator.get(), &state)));
      NEB_TRY(check(state));
      if (state == 0 && isDone())
        return {};
      auto now = std::chrono::steady_clock::now();
      waited += std::min<Seconds>(now - std::exchange(last, now), Seconds(1));
    }
    return systemFailure("NCCL did not {} within {}; NCCL_DEBUG=INFO shows where it waits", doing,
                         formatSeconds(deadline));
  }

  std::shared_ptr<Gpu> gpu;
  api::NcclFunctions nccl;
  int member;
  int members;
  Seconds deadline = findDeadline();
  Owned<api::Stream> stream{nullptr, nullptr};
  Owned<api::Communicator> communicator{nullptr, nullptr};
};

} // namespace

Result<std::unique_ptr<CardCollectives>> joinByNccl(std::shared_ptr<Gpu> gpu,
                                                    const DeviceGroup &group) {
  // Even a member without NCCL takes part in the broadcast, so that none waits in it.
  Result<api::NcclFunctions> nccl = loadNccl();
  api::UniqueId id = {};
  if (nccl && group.member == 0 && nccl->ncclGetUniqueId(&id) != 0)
    id = {};
  NEB_TRY(group.broadcast(std::as_writable_bytes(std::span(id.bytes))));
  NEB_TRY(nccl);
  if (std::ranges::all_of(id.bytes, std::logical_not()))
    return systemFailure("NCCL did not start in the first rank; NCCL_DEBUG=WARN shows the cause");
  auto collectives = std::make_unique<NcclCollectives>(std::move(gpu), *nccl, group);
  NEB_TRY(collectives->join(id));
  return collectives;
}

} // namespace neb::cuda
