// What ops cost, from nominal speeds. The same job gives the same figures on every machine, so
// owners who compile apart arrive at one plan.
#pragma once

#include "ir/Ops.h"

namespace neb {

/// The time that one thread needs for `op`.
double estimateThreadSeconds(mlir::Operation *op);

/// How many threads' work a cloud does at once.
double speedOf(CloudOp cloud);

inline double estimateSeconds(mlir::Operation *op, CloudOp cloud) {
  return estimateThreadSeconds(op) / speedOf(cloud);
}

/// The time that a stage takes in its cloud.
double estimateSeconds(StageOp stage);

/// The time that one thread needs to pass over this many bytes of memory.
double estimateMemorySeconds(double bytes);

} // namespace neb
