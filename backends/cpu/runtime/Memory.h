// Host memory for tensors.
#pragma once

#include "runtime/device/Device.h"

namespace neb::cpu {

/// Zeroed pages, which take no memory until they are touched.
Result<std::unique_ptr<Allocation>> allocatePages(size_t bytes);

} // namespace neb::cpu
