// An integer codec for activations and their gradients: the quantizer of `Channel.h`, with each
// channel evened out first, and with more bits for a row's first token.
#pragma once

#include "passes/compress/Channel.h"
#include "passes/compress/Statistics.h"

namespace neb {

struct IntegerCrossing {
  CrossingId id;
  TransferOp transfer;
  /// Null if the tensor is too small to have any.
  const ChannelStatistics *statistics = nullptr;
  bool addsToStatistics = false;
  /// Whether the tensor is `[rows, length, width]`, and each row's first token takes 8 bits.
  bool sparesFirst = false;
  /// At the sender, if it has zeroed padding: which tokens are real.
  mlir::Value real = {};
  /// If the link adapts, at the sender and at the receiver: whether the tensor crosses as it is.
  std::array<mlir::Value, 2> isExact = {};
};

struct IntegerDelivery {
  mlir::Value restored;
  /// At the sender. Each token counts alike, and so does each channel.
  mlir::Value squaredError, squaredSignal;
};

/// `channel` has a step.
IntegerDelivery buildIntegerCodec(const IntegerCrossing &crossing, mlir::Value tensor,
                                  const Channel &channel);

} // namespace neb
