// The runtime half of the NPU backend.
#pragma once

#include "runtime/device/Device.h"

namespace neb::npu {

Result<std::unique_ptr<Device>> openDevice(const DeviceOptions &options);

} // namespace neb::npu
