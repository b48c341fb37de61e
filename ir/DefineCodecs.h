// The definition of each codec op but `svd` by primitives.
#pragma once

#include "ir/Builder.h"

#include <cfloat>

namespace neb {

/// Builds the results of `op`. Gives none if `op` is not defined here.
llvm::SmallVector<mlir::Value, 4> defineCodec(Builder &b, mlir::Operation *op);

// Parts that the definitions share with the reference kernels.

/// Whether `rotate` negates the element at this position first.
bool rotationFlips(int64_t position);

/// Adding this multiple of a float and taking it off again leaves four significant bits.
constexpr float kScaleRounder = 0x1p20;
constexpr float kLargestRounder = FLT_MAX / 2;

/// `top_k` compares magnitudes at this many bits.
constexpr int kMagnitudeBits = 16;
constexpr float kTopMagnitude = (1 << kMagnitudeBits) - 1;

} // namespace neb
