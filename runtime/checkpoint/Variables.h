// A cloud's weights, buffers, optimizer state and accumulators, in its device's memory.
#pragma once

#include "runtime/device/Device.h"
#include "runtime/format/Bundle.pb.h"
#include "support/Safetensors.h"

#include <filesystem>
#include <memory>
#include <vector>

namespace neb {

constexpr size_t alignTensor(size_t bytes) {
  return (bytes + kTensorAlignment - 1) / kTensorAlignment * kTensorAlignment;
}

class Variables {
public:
  using Kind = proto::Variable::Kind;

  Variables(const proto::Bundle &bundle, Device &device);

  /// Sets all to zero. Addresses change.
  Status reset();

  /// Reads the variables of one kind from a safetensors file.
  Status load(Kind kind, const std::filesystem::path &path);

  /// Writes the variables of one kind. They may change again once this returns, so the slow
  /// `commit` is left to the caller.
  Result<SafetensorsWriter> write(Kind kind, const std::filesystem::path &path) const;

  DeviceAddress address(size_t variable) const { return memory->address() + offsets[variable]; }

private:
  const proto::Bundle &bundle;
  Device &device;
  std::vector<size_t> offsets;
  size_t totalBytes = 0;
  std::unique_ptr<Allocation> memory;
};

} // namespace neb
