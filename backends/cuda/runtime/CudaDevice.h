// The runtime half of the CUDA backend.
#pragma once

#include "runtime/device/Device.h"

namespace neb::cuda {

Result<std::unique_ptr<Device>> openDevice(const DeviceOptions &options);

} // namespace neb::cuda
