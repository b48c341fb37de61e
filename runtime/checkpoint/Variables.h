// A cloud's weights, buffers, optimizer state and accumulators, in its devices' memory. Files hold
// whole tensors, however many ranks share them, so a checkpoint fits any number of replicas.
#pragma once

#include "runtime/device/Device.h"
#include "runtime/format/Layout.h"
#include "support/Safetensors.h"

#include <filesystem>
#include <functional>
#include <memory>
#include <vector>

namespace neb {

constexpr size_t alignTensor(size_t bytes) {
  return (bytes + kTensorAlignment - 1) / kTensorAlignment * kTensorAlignment;
}

class Variables {
public:
  using Kind = proto::Variable::Kind;

  /// Takes a device for each rank.
  Variables(const proto::Bundle &bundle, std::vector<Device *> devices);

  /// Sets all to zero. Addresses change.
  Status reset();
  /// Sets those to zero that are marked `is_dispensable`.
  Status clearDispensable();

  /// Reads the variables of one kind from a safetensors file. Weights also fill their rounded
  /// copies. For their starting values, `fetched` is the folder with those that have a source, and
  /// floats may come in another type.
  Status load(Kind kind, const std::filesystem::path &path,
              const std::filesystem::path &fetched = {});

  /// Sees each piece of a variable before it is written, and may refuse it.
  using Inspector = std::function<Status(const proto::Variable &, std::span<const std::byte>)>;

  /// Writes the variables of one kind. They may change again once this returns, so the slow
  /// `commit` is left to the caller.
  Result<SafetensorsWriter> write(Kind kind, const std::filesystem::path &path,
                                  const Inspector &inspect = {}) const;

  /// What a replica holds of a variable, with the padding of its slices.
  DeviceRange range(size_t variable, size_t replica) const;
  DeviceAddress slice(size_t variable, size_t replica) const;
  /// Whether each replica holds only its own slice.
  bool isSharded(size_t variable) const { return places[variable].isSharded; }
  /// What `reset` allocates in each replica.
  const std::vector<size_t> &bytesByDevice() const { return totalBytes; }
  /// The memory that the variables of one kind take in a rank.
  size_t bytesOf(Kind kind, size_t rank) const;

private:
  struct Place {
    size_t device = 0;
    size_t offset = 0;
    size_t bytes = 0;
    size_t sliceBytes = 0; ///< 0 unless a stage takes it in slices.
    bool isSharded = false;
  };

  /// The size of the piece that starts at `offset` of a tensor of `bytes`, and lies in one rank.
  size_t pieceAt(size_t variable, size_t offset, size_t bytes) const;
  Status store(size_t variable, size_t offset, std::span<const std::byte> piece);
  Status fetch(size_t variable, size_t offset, std::span<std::byte> piece) const;
  Status fill(size_t variable, const TensorView &tensor, const std::function<void()> &evict,
              size_t &residentBytes);
  Device &deviceOf(size_t variable, size_t replica) const {
    return *devices[layout.rankOf(replica, places[variable].device)];
  }

  const proto::Bundle &bundle;
  Layout layout;
  std::vector<Device *> devices;
  std::vector<Place> places;
  std::vector<size_t> totalBytes;                  ///< By device.
  std::vector<std::unique_ptr<Allocation>> memory; ///< By rank.
};

} // namespace neb
