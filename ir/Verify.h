// Checks that the verifiers of several ops share.
#pragma once

#include "ir/Ops.h"

namespace neb {

/// The element type of a matrix product of `factor`.
inline mlir::Type productTypeOf(mlir::Value factor) {
  mlir::Type element = elementTypeOf(factor);
  return element.isBF16() ? mlir::Float32Type::get(element.getContext()) : element;
}

inline mlir::LogicalResult verifyShape(mlir::Operation *op, llvm::StringRef what, mlir::Value value,
                                       llvm::ArrayRef<int64_t> expected) {
  if (shapeOf(value) == expected)
    return mlir::success();
  return op->emitOpError() << what << " has shape " << formatShape(shapeOf(value))
                           << ", but must have " << formatShape(expected);
}

inline mlir::LogicalResult verifyAxis(mlir::Operation *op, mlir::Value value, int64_t axis) {
  if (axis >= 0 && axis < rankOf(value))
    return mlir::success();
  return op->emitOpError() << "shape " << formatShape(shapeOf(value)) << " has no axis " << axis;
}

} // namespace neb
