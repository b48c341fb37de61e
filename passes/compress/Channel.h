// Each codec as the ops on the two sides of a link.
#pragma once

#include "ir/Builder.h"

namespace neb {

/// One end of a link.
struct ChannelEnd {
  Builder &b;
  /// The key of each row, for stochastic rounding. Without keys, values round to nearest.
  mlir::Value keys = {};
};

/// The way of one tensor over a link.
struct Channel {
  ChannelEnd sender, receiver;
  /// Takes each part that crosses, and returns it as received.
  llvm::function_ref<mlir::Value(mlir::Value)> send;
  /// Tells this tensor's random draws from all others.
  uint32_t stream = 0;
  /// At the sender: a quantizer's step, in place of its format's own.
  mlir::Value step = {};
};

struct Delivery {
  mlir::Value restored;     ///< At the receiver.
  mlir::Value squaredError; ///< At the sender: a scalar, the sum over the tensor.
  /// At the sender, for an integer format without a reduction: what the receiver restores.
  mlir::Value echo = {};
};

/// Builds the ops that compress `tensor` and those that restore it. `codec` is as `codecFor` gives
/// it, and not `none`.
Delivery buildCodec(const Codec &codec, mlir::Value tensor, const Channel &channel);

/// The sum of the squares of all elements, as a scalar.
mlir::Value buildSumOfSquares(Builder &b, mlir::Value tensor);

} // namespace neb
