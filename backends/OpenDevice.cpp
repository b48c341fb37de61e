#include "runtime/device/Device.h"

#define NEB_BACKEND(name)                                                                          \
  namespace neb::name {                                                                            \
  Result<std::unique_ptr<Device>> openDevice(const DeviceOptions &);                               \
  }
#include "backends/Backends.def"

namespace neb {

Result<std::unique_ptr<Device>> openDevice(std::string_view kind, const DeviceOptions &options) {
#define NEB_BACKEND(name)                                                                          \
  if (kind == #name)                                                                               \
    return name::openDevice(options);
#include "backends/Backends.def"
  return badInput("this build of Nebula does not run the device \"{}\"", kind);
}

} // namespace neb
