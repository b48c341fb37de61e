// `neb-run --describe-machine`: what a job should say of this machine.
#pragma once

#include "support/Error.h"

#include <string>
#include <string_view>

namespace neb::machine {

/// Describes, as JSON, the device that `wanted` names as `DEVICE` or `DEVICE:VARIANT`, and fails if
/// it cannot be used. If `wanted` is empty, that is a GPU if one works, and else the processor.
Result<std::string> describeHardware(std::string_view wanted);

} // namespace neb::machine
