// `neb-run --probe` measures this cloud's device and, with the other clouds, the job's links.
// `neb-run --probe-link` measures one link before there are any bundles.
#pragma once

#include "runtime/host/RunCloud.h"

#include <limits>

namespace neb {

struct ProbeOptions {
  std::filesystem::path file;
  std::vector<std::string> linkEnds; ///< NAME=PUBLIC_KEY of both clouds, in the same order in each.
  double seconds = 2;                ///< For the device, and for each direction of each link.
  double mostBytes = std::numeric_limits<double>::infinity(); ///< In each direction of each link.
};

/// Meets the other clouds as `runCloud` would, and writes all that they found to the file.
Status probeCloud(const RunOptions &options, const ProbeOptions &probe,
                  const DeviceOpener &openDevice, const std::atomic<bool> &stop);

/// Meets the other one of the `linkEnds`, and prints what they found. This cloud is the one whose
/// key it has, and `train.peer_timeout` limits only its wait for a connection.
Status probeLink(const RunOptions &options, const ProbeOptions &probe,
                 const std::atomic<bool> &stop);

} // namespace neb
