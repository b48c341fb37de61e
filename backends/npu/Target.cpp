#include "backends/npu/Target.h"

namespace neb::npu {

Result<Target> findTarget(std::string_view name) {
  std::string own(name.empty() ? "NPU" : name);
  if (own == "CPU-fp16")
    return Target{own, "CPU", /*emulatesFp16=*/true};
  // OpenVINO's AUTO and HETERO are left out because they choose a device without saying so.
  if (own == "NPU" || own == "CPU" || own.starts_with("NPU."))
    return Target{own, own};
  return badInput("the npu device has no npu_target \"{}\"; choose \"NPU\", or \"CPU\" or "
                  "\"CPU-fp16\" to run the same graphs without one",
                  name);
}

} // namespace neb::npu
