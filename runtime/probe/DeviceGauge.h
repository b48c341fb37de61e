// Measures a cloud's device with the work that it will be given.
#pragma once

#include "runtime/device/Device.h"
#include "runtime/format/BundleFile.h"
#include "support/Units.h"

namespace neb {

/// The `speed` at which the planner would have predicted the time that the bundle's stages take on
/// `device`, the cloud's first. They run on made-up data for about `duration`, and at least twice.
Result<double> measureSpeed(const proto::Bundle &bundle, const std::filesystem::path &bundleFolder,
                            Device &device, Seconds duration);

/// The memory that this process could take now, within the limits of its control groups.
uint64_t availableHostMemory(const std::filesystem::path &root = "/");

} // namespace neb
