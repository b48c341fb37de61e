// Runs one cloud in this process, on real threads and the real network.
#pragma once

#include "runtime/device/Device.h"
#include "runtime/host/RunOptions.h"

#include <atomic>

namespace neb {

using DeviceOpener =
    std::function<Result<std::unique_ptr<Device>>(std::string_view kind, const DeviceOptions &)>;

/// Returns when the run has finished, has failed, or has obeyed `stop`. Each rank of the cloud
/// calls it, and only rank 0 gives the run's outcome.
Status runCloud(const RunOptions &options, const DeviceOpener &openDevice, std::atomic<bool> &stop);

} // namespace neb
