// `neb-run --probe`: measures this cloud's device and, with the other clouds, the job's links.
#pragma once

#include "runtime/host/RunCloud.h"

namespace neb {

struct ProbeOptions {
  std::filesystem::path file;
  double seconds = 2; ///< For the device, and for each direction of each link.
};

/// Meets the other clouds as `runCloud` would, and writes all that they found to the file.
Status probeCloud(const RunOptions &options, const ProbeOptions &probe,
                  const DeviceOpener &openDevice, const std::atomic<bool> &stop);

} // namespace neb
