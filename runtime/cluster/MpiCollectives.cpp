#include "runtime/cluster/MpiCollectives.h"

#include <algorithm>
#include <vector>

namespace neb {
namespace {

/// Tensors are summed in pieces that stay in the cache, several at a time to hide the latency. No
/// piece spans two tensors, so the order of a sum does not depend on what is reduced along with it.
constexpr size_t kPieceBytes = size_t{256} << 10;
constexpr size_t kPiecesAtOnce = 16;

class MpiCollectives final : public Collectives {
public:
  MpiCollectives(Mpi &mpi, Device &device, const DeviceGroup &group)
      : mpi(mpi), device(device), replica(group.member), replicas(group.members) {}

  Status allReduce(std::span<const DeviceRange> tensors) override {
    std::vector<DeviceRange> pieces;
    for (auto [start, bytes] : tensors)
      for (size_t done = 0; done < bytes; done += kPieceBytes)
        pieces.push_back({start + done, std::min(kPieceBytes, bytes - done)});
    for (size_t done = 0; done < pieces.size(); done += kPiecesAtOnce)
      NEB_TRY(
          reduce(std::span(pieces).subspan(done, std::min(kPiecesAtOnce, pieces.size() - done))));
    return {};
  }

  Status allGather(std::span<const DeviceRange> tensors) override {
    if (device.isHostMemory()) {
      std::vector<Mpi::Bytes> buffers;
      for (auto [start, bytes] : tensors)
        buffers.emplace_back(start, bytes);
      mpi.allGather(buffers);
      return {};
    }
    for (auto [start, bytes] : tensors) {
      Mpi::Bytes whole = stage(bytes);
      size_t slice = bytes / replicas;
      NEB_TRY(device.download(start + replica * slice, whole.subspan(replica * slice, slice)));
      mpi.allGather({&whole, 1});
      NEB_TRY(device.upload(whole, start));
    }
    return {};
  }

private:
  Mpi::Bytes stage(size_t bytes) {
    staging.resize(std::max(staging.size(), bytes));
    return std::span(staging).first(bytes);
  }

  Status reduce(std::span<const DeviceRange> pieces) {
    bool isStaged = !device.isHostMemory();
    std::vector<Mpi::Bytes> buffers;
    for (auto [start, bytes] : pieces) {
      size_t offset = buffers.size() * kPieceBytes;
      buffers.push_back(isStaged ? stage(kPiecesAtOnce * kPieceBytes).subspan(offset, bytes)
                                 : Mpi::Bytes(start, bytes));
      NEB_TRY(isStaged ? device.download(start, buffers.back()) : Status());
    }
    mpi.allReduce(buffers);
    for (size_t i = 0; i < pieces.size() && isStaged; ++i)
      NEB_TRY(device.upload(buffers[i], pieces[i].start));
    return {};
  }

  Mpi &mpi;
  Device &device;
  size_t replica, replicas;
  std::vector<std::byte> staging;
};

} // namespace

std::unique_ptr<Collectives> collectThroughMpi(Mpi &mpi, Device &device, const DeviceGroup &group) {
  return std::make_unique<MpiCollectives>(mpi, device, group);
}

} // namespace neb
