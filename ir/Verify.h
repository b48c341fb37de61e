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

/// Those of `devices` that are not null must name one.
inline mlir::LogicalResult verifyDevices(mlir::Operation *op, mlir::SymbolTableCollection &symbols,
                                         llvm::ArrayRef<mlir::Attribute> devices) {
  for (mlir::Attribute name : devices)
    if (name && !symbols.lookupNearestSymbolFrom<DeviceOp>(op, cast<mlir::SymbolRefAttr>(name)))
      return op->emitOpError() << "names " << name << ", which is not a device";
  return mlir::success();
}

inline bool lists(mlir::ArrayAttr texts, llvm::StringRef text) {
  return llvm::is_contained(texts.getAsValueRange<mlir::StringAttr>(), text);
}

inline mlir::LogicalResult verifyAxis(mlir::Operation *op, mlir::Value value, int64_t axis) {
  if (axis >= 0 && axis < rankOf(value))
    return mlir::success();
  return op->emitOpError() << "shape " << formatShape(shapeOf(value)) << " has no axis " << axis;
}

} // namespace neb
