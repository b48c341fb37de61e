// The memory of one replica of a device.
#pragma once

#include "ir/Ops.h"

#include <cmath>

namespace neb {

struct Footprint {
  /// Variables, and the most that one stage needs while it runs.
  double fixedBytes = 0;
  /// What stages hand on to each other.
  double bytesPerMicroBatch = 0;

  double bytesFor(int64_t inFlight) const { return fixedBytes + inFlight * bytesPerMicroBatch; }

  /// How many of `wanted` micro-batches the cloud's memory holds; possibly none.
  int64_t mostInFlight(CloudOp cloud, int64_t wanted) const {
    if (!cloud.getMemory() || bytesFor(wanted) <= *cloud.getMemory())
      return wanted;
    return std::max(0.0, (*cloud.getMemory() - fixedBytes) / std::max(1.0, bytesPerMicroBatch));
  }
};

/// By cloud, for a module whose stages are outlined.
llvm::StringMap<Footprint> measureFootprints(mlir::ModuleOp module);

/// How many of a segment's `savedBytes` it should recompute at once. Longer stretches take more
/// memory themselves, and leave fewer boundaries to keep for each micro-batch in flight.
inline double stretchBytes(double savedBytes, double boundaryBytes, int64_t inFlight) {
  return std::min(savedBytes, std::sqrt(savedBytes * boundaryBytes * inFlight));
}

/// What is taken to cross a narrow point, given the sizes of all activations: the median of
/// those that are not tiny.
double typicalBytes(std::vector<double> sizes);

} // namespace neb
