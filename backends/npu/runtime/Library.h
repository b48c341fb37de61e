// Finds and loads OpenVINO's C library.
#pragma once

#include "support/Error.h"

namespace neb::npu {

/// The handle for `dlsym`, good until the process ends. docs/guides/npu.md lists where this looks.
Result<void *> loadOpenVino();

} // namespace neb::npu
