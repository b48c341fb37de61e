// What ops cost, and how fast devices and links work that off.
#pragma once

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
  /// The same ops on `scale` times as many tokens.
  Work scaled(double scale) const { return {flops * scale, bytes * scale, weightBytes, kernels}; }
};

Work workOf(mlir::Operation *op);

/// The rates of one of a cloud's devices: the nominal ones of its kind, times the cloud's `speed`.
struct Rates {
  double flops = 0, bytes = 0;
  double kernelSeconds = 0;

  static Rates of(CloudOp cloud);
  double secondsFor(const Work &work) const;
};

/// What one thread of a CPU with `speed = 1` reaches in a large matrix product.
constexpr double kNominalThreadFlops = 90e9;
/// What a CPU cloud that names no thread count is taken to have.
constexpr int64_t kUsualThreads = 2;

/// How many times as fast as one thread this many are.
double speedUpOf(int64_t threads);

/// The time that a stage takes in its cloud.
double estimateSeconds(StageOp stage);

/// A message's time on `link`, and from leaving it until its arrival.
double sendingSeconds(LinkOp link, double bytes);
double latencyOf(LinkOp link);

/// The time in which a cloud's replicas sum or share this many bytes.
double exchangeSeconds(CloudOp cloud, double bytes);

/// The value that `value` is a view of, or itself.
mlir::Value viewedValue(mlir::Value value);

/// Whether `value` is a weight, or will be added to a weight's gradient.
bool isWeightSized(mlir::Value value);

} // namespace neb
