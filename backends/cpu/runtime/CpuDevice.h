// The runtime half of the CPU backend.
#pragma once

#include "runtime/device/Device.h"

namespace neb::cpu {

Result<std::unique_ptr<Device>> openDevice(const DeviceOptions &options);

} // namespace neb::cpu
