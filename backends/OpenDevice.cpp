#include "backends/cpu/runtime/CpuDevice.h"
#include "runtime/device/Device.h"

namespace neb {

Result<std::unique_ptr<Device>> openDevice(std::string_view kind, const DeviceOptions &options) {
  if (kind == "cpu")
    return cpu::openDevice(options);
  return badInput("this build of Nebula runs only the device \"cpu\", not \"{}\"", kind);
}

} // namespace neb
