#include "backends/cpu/runtime/CpuDevice.h"
#include "backends/cuda/runtime/CudaDevice.h"
#include "backends/npu/runtime/NpuDevice.h"
#include "runtime/device/Device.h"

namespace neb {

Result<std::unique_ptr<Device>> openDevice(std::string_view kind, const DeviceOptions &options) {
  if (kind == "cpu")
    return cpu::openDevice(options);
  if (kind == "cuda")
    return cuda::openDevice(options);
  if (kind == "npu")
    return npu::openDevice(options, cpu::openDevice);
  return badInput("this build of Nebula does not run the device \"{}\"", kind);
}

} // namespace neb
