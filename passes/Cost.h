// What ops cost, and how fast devices and links work that off.
#pragma once

#include "backends/Traits.h"
#include "ir/Ops.h"

namespace neb {

/// The work of some ops, in terms that hold for any device.
struct Work {
  double flops = 0;
  /// Memory traffic that grows with a micro-batch's tokens.
  double bytes = 0;
  /// Memory traffic of weights and their gradients, which a micro-batch of any size causes.
  double weightBytes = 0;
  double kernels = 0;

  Work &operator+=(const Work &other);
  Work times(double count) const {
    return {flops * count, bytes * count, weightBytes * count, kernels * count};
  }
  /// The same ops on `scale` times as many tokens.
  Work scaled(double scale) const { return {flops * scale, bytes * scale, weightBytes, kernels}; }
};

Work workOf(mlir::Operation *op);

DeviceTarget targetOf(DeviceOp device);
/// What its backend says of it, with the rates multiplied by its `speed`.
Traits traitsOf(DeviceOp device);

double secondsFor(const Rates &rates, const Work &work);

/// The time that one run of a stage takes on its device.
double estimateSeconds(StageOp stage);

/// A message's time on `link`, and from leaving it until its arrival.
double sendingSeconds(LinkOp link, double bytes);
double latencyOf(LinkOp link);

/// The time in which a device's replicas sum or share this many bytes.
double exchangeSeconds(DeviceOp device, double bytes);

/// The value that `value` is a view of, or itself.
mlir::Value viewedValue(mlir::Value value);

/// Whether `value` is a weight, or will be added to a weight's gradient.
bool isWeightSized(mlir::Value value);

} // namespace neb
