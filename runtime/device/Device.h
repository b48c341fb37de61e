// What the engine asks of a backend. The runtime half of each backend implements it.
#pragma once

#include "support/Error.h"

#include <chrono>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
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

/// One device with one cloud's stages loaded. One thread at a time calls it, but for this: while a
/// checkpoint is written, a second thread downloads variables that no running stage changes.
class Device {
public:
  virtual ~Device() = default;

  virtual Result<std::unique_ptr<Allocation>> allocate(size_t bytes) = 0;
  virtual Status upload(std::span<const std::byte> source, DeviceAddress target) = 0;
  virtual Status download(DeviceAddress source, std::span<std::byte> target) = 0;

  /// Runs the stage at index `entry` of those that the backend compiled, and waits for it.
  /// Scratch memory is the device's own.
  virtual Status run(size_t entry, const StageBindings &bindings) = 0;
};

/// Told of each op or fused kernel, on the thread that called `Device::run`.
using OpObserver =
    std::function<void(std::string_view name, std::chrono::steady_clock::time_point start,
                       std::chrono::steady_clock::time_point end)>;

struct DeviceOptions {
  std::filesystem::path programFolder; ///< What the backend's compiler half wrote.
  int threads = 0;                     ///< 0 takes every core.
  OpObserver observeOp;                ///< Set only for a profile.
};

/// Opens the backend that a job calls `kind`, such as "cpu". `backends/` defines this.
Result<std::unique_ptr<Device>> openDevice(std::string_view kind, const DeviceOptions &options);

} // namespace neb
