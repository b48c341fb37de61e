#include "backends/cuda/runtime/Nccl.h"

#include <thread>

namespace neb::cuda {
namespace {

constexpr int kInvalidUsage = 5;

class NcclCollectives final : public Collectives {
public:
  NcclCollectives(std::shared_ptr<Gpu> gpu, const api::NcclFunctions &nccl,
                  const ReplicaGroup &group)
      : gpu(std::move(gpu)), nccl(nccl), replica(group.replica), replicas(group.replicas) {}
  ~NcclCollectives() override { static_cast<void>(gpu->enter()); }

  Status join(const ReplicaGroup &group) {
    NEB_TRY(gpu->enter());
    NEB_ASSIGN(stream, gpu->createStream());
    api::UniqueId id = {};
    if (replica == 0)
      NEB_TRY(check(nccl.ncclGetUniqueId(&id)));
    NEB_TRY(group.broadcast(std::as_writable_bytes(std::span(id.bytes))));
    api::Communicator joined = nullptr;
    if (int result = nccl.ncclCommInitRank(&joined, replicas, id, replica); result != 0)
      return systemFailure("{}; {}", check(result).error().message,
                           result == kInvalidUsage ? "each rank needs a GPU of its own"
                                                   : "NCCL_DEBUG=WARN shows the cause");
    // Nothing is under way between calls, and aborting does not wait for a replica that has died.
    communicator = {joined, nccl.ncclCommAbort};
    return {};
  }

  Status allReduce(std::span<const DeviceRange> tensors) override {
    return together(tensors, [&](const DeviceRange &tensor) {
      return nccl.ncclAllReduce(tensor.start, tensor.start, tensor.bytes / sizeof(float),
                                api::kNcclF32, api::kNcclSum, communicator.get(), stream.get());
    });
  }

  Status allGather(std::span<const DeviceRange> tensors) override {
    return together(tensors, [&](const DeviceRange &tensor) {
      size_t slice = tensor.bytes / replicas;
      return nccl.ncclAllGather(tensor.start + replica * slice, tensor.start, slice,
                                api::kNcclBytes, communicator.get(), stream.get());
    });
  }

private:
  Status check(int result) const {
    if (result == 0)
      return {};
    return systemFailure("NCCL failed: {} ({})", nccl.ncclGetErrorString(result),
                         nccl.ncclGetLastError(communicator.get()));
  }

  using Start = std::function<int(const DeviceRange &)>;

  Status together(std::span<const DeviceRange> tensors, const Start &start) {
    if (!communicator)
      return systemFailure("NCCL has failed before");
    NEB_TRY(gpu->enter());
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
    int result = 0;
    for (const DeviceRange &tensor : tensors)
      if (result == 0 && tensor.bytes > 0)
        result = start(tensor);
    int ended = nccl.ncclGroupEnd();
    NEB_TRY(check(result != 0 ? result : ended));
    return wait();
  }

  /// A lost peer leaves NCCL's kernel spinning, so a plain wait would never end.
  Status wait() const {
    int state = 0;
    while ((state = gpu->driver.cuStreamQuery(stream.get())) == api::kNotReady) {
      int error = 0;
      NEB_TRY(check(nccl.ncclCommGetAsyncError(communicator.get(), &error)));
      NEB_TRY(check(error));
      std::this_thread::yield();
    }
    return gpu->check(state, "run NCCL");
  }

  std::shared_ptr<Gpu> gpu;
  api::NcclFunctions nccl;
  int replica;
  int replicas;
  Owned<api::Stream> stream{nullptr, nullptr};
  Owned<api::Communicator> communicator{nullptr, nullptr};
};

} // namespace

Result<std::unique_ptr<Collectives>> joinByNccl(std::shared_ptr<Gpu> gpu,
                                                const ReplicaGroup &group) {
  NEB_ASSIGN(api::NcclFunctions nccl, loadNccl());
  auto collectives = std::make_unique<NcclCollectives>(std::move(gpu), nccl, group);
  NEB_TRY(collectives->join(group));
  return collectives;
}

} // namespace neb::cuda
