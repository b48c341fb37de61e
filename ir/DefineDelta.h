// The gated delta rule and its gradient, by matrix products over chunks of positions.
#pragma once

#include "ir/Builder.h"

namespace neb {

/// The most positions in a chunk.
constexpr int64_t kDeltaChunk = 64;

llvm::SmallVector<mlir::Value, 4> defineDelta(Builder &b, GatedDeltaOp op);
llvm::SmallVector<mlir::Value, 4> defineDelta(Builder &b, GatedDeltaGradOp op);

} // namespace neb
