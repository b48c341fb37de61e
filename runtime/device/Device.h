// What the engine asks of a backend. The runtime half of each backend implements it.
#pragma once

#include "support/Error.h"

#include <chrono>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

namespace neb {

/// An address in a device's memory. The engine adds offsets to it and never dereferences it.
using DeviceAddress = std::byte *;

/// Every tensor that a stage is given starts at a multiple of this.
constexpr size_t kTensorAlignment = 64;

/// Device memory that starts as zeros and is freed with this object.
class Allocation {
public:
  virtual ~Allocation() = default;
  virtual DeviceAddress address() const = 0;
};

/// The tensors of one run of a stage. No two of them overlap, but for equal arguments.
struct StageBindings {
  std::span<const DeviceAddress> arguments; ///< The stage's operands, which it leaves unchanged.
  std::span<const DeviceAddress> results;   ///< The stage's results, which it writes in full.
  std::span<const DeviceAddress> variables; ///< In the order of `StageOp::getVariables`.
};

struct DeviceRange {
  DeviceAddress start = nullptr;
  size_t bytes = 0;
};

/// Joins one device to its twins in the cloud's other replicas. All make the same calls in the same
/// order, perhaps while stages run on other tensors. A call returns when its results are in place,
/// and they are the same in every run.
class Collectives {
public:
  virtual ~Collectives() = default;
  /// Replaces each F32 tensor by its sum over the replicas.
  virtual Status allReduce(std::span<const DeviceRange> tensors) = 0;
  /// Each tensor has an equal slice for each replica, which gives its own to the others.
  virtual Status allGather(std::span<const DeviceRange> tensors) = 0;
};

/// The vendor's collectives, which can also join two devices of a pipeline.
class CardCollectives : public Collectives {
public:
  /// Overwrites each tensor with member 0's.
  virtual Status broadcast(std::span<const DeviceRange> tensors) = 0;
};

struct DeviceGroup {
  int member = 0;
  int members = 1;
  /// Overwrites the bytes with member 0's. All members must call it alike.
  std::function<Status(std::span<std::byte>)> broadcast;
};

/// One device with one cloud's stages loaded. One thread at a time runs stages. Meanwhile others
/// may upload, download and reduce tensors that the running stage does not change or see changed.
class Device {
public:
  virtual ~Device() = default;

  virtual Result<std::unique_ptr<Allocation>> allocate(size_t bytes) = 0;
  virtual Status upload(std::span<const std::byte> source, DeviceAddress target) = 0;
  virtual Status download(DeviceAddress source, std::span<std::byte> target) = 0;

  /// Runs the stage at index `entry` of those that the backend compiled, and waits for it.
  /// Scratch memory is the device's own.
  virtual Status run(size_t entry, const StageBindings &bindings) = 0;

  /// What the device has allocated for the tensors within stages, as its compiler half planned.
  virtual size_t scratchBytes() const { return 0; }
  /// The memory that is free for a run, or nothing if the device computes in the host's.
  virtual std::optional<uint64_t> memoryBytes() const { return std::nullopt; }
  /// The most of that memory that has been in use.
  virtual std::optional<uint64_t> peakMemoryBytes() const { return std::nullopt; }
  /// Whether this process may dereference the device's addresses, which spares MPI a copy.
  virtual bool isHostMemory() const { return false; }
  /// Null leaves the group's work to MPI. All members must answer alike.
  virtual Result<std::unique_ptr<CardCollectives>> join(const DeviceGroup &group) {
    return nullptr;
  }
};

/// Told of each op or fused kernel, on the thread that called `Device::run`.
using OpObserver =
    std::function<void(std::string_view name, std::chrono::steady_clock::time_point start,
                       std::chrono::steady_clock::time_point end)>;

struct DeviceOptions {
  std::filesystem::path programFolder; ///< What the backend's compiler half wrote.
  int threads = 0;                     ///< 0 takes every core.
  OpObserver observeOp;                ///< Set only for a profile.
  int localRank = 0; ///< Counts the cloud's processes on this machine, to give each its own card.
  /// Tells the user of a shortcoming that does not stop the run. It may be unset.
  std::function<void(std::string_view)> warn;
};

/// Opens the backend that a job calls `kind`, such as "cpu". `backends/` defines this.
Result<std::unique_ptr<Device>> openDevice(std::string_view kind, const DeviceOptions &options);

} // namespace neb
