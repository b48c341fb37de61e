// A tensor's value inside the compiler.
#pragma once

#include "ir/Types.h"

#include <mlir/IR/BuiltinAttributes.h>

#include <span>
#include <vector>

namespace neb {

/// Holds floats as `double` and integers as `int64_t`, in row-major order, so that one kernel
/// serves every element type. Only the vector of the tensor's own kind is filled.
struct Tensor {
  /// All zeros.
  explicit Tensor(mlir::Type tensorType);
  explicit Tensor(mlir::DenseElementsAttr elements);
  /// From the layout of `TensorSpec`; `bytes` must have the type's size.
  Tensor(mlir::Type tensorType, std::span<const std::byte> bytes);

  mlir::DenseElementsAttr toAttribute() const;
  std::vector<std::byte> toBytes() const;

  llvm::ArrayRef<int64_t> shape() const { return type.getShape(); }
  int64_t size() const { return isReal() ? reals.size() : integers.size(); }
  bool isReal() const { return integers.empty(); }
  /// Any element as a number.
  double number(int64_t index) const { return isReal() ? reals[index] : integers[index]; }

  void copyElement(int64_t index, const Tensor &source, int64_t sourceIndex) {
    if (isReal())
      reals[index] = source.reals[sourceIndex];
    else
      integers[index] = source.integers[sourceIndex];
  }

  /// Rounds or wraps every element to what the element type can hold.
  void fitToType();

  mlir::RankedTensorType type;
  std::vector<double> reals;
  std::vector<int64_t> integers;
};

} // namespace neb
