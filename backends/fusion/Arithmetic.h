// The arithmetic of a kernel's `Map` instructions in MLIR's `arith` and `math` dialects, for
// scalars and vectors alike.
#pragma once

#include "backends/fusion/Graph.h"

namespace neb::fusion {

/// How a kernel holds an element. The 16-bit floats are only moved, so they are plain bits.
mlir::Type registerType(mlir::Type element);
/// As `registerType`, but a boolean is a byte.
mlir::Type memoryType(mlir::Type element);

/// `element`, as a scalar or a vector as `like` is.
mlir::Type shapedLike(mlir::Type like, mlir::Type element);

/// `value` in its register type, as a scalar or a vector as `like` is.
mlir::Value emitConstant(mlir::ImplicitLocOpBuilder &builder, mlir::TypedAttr value,
                         mlir::Type like);

/// The operands are all scalars or all vectors. `from` is the element type of the last of them,
/// and `to` that of the result.
mlir::Value emitMap(mlir::ImplicitLocOpBuilder &builder, Function function,
                    mlir::ValueRange operands, mlir::Type from, mlir::Type to);

} // namespace neb::fusion
