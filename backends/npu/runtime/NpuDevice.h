// The runtime half of the NPU backend.
#pragma once

#include "runtime/device/Device.h"

namespace neb::npu {

/// Opens the backend that runs the host's share. Its addresses must be this process's own.
using HostOpener = std::function<Result<std::unique_ptr<Device>>(const DeviceOptions &)>;

Result<std::unique_ptr<Device>> openDevice(const DeviceOptions &options,
                                           const HostOpener &openHost);

} // namespace neb::npu
