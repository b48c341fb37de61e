// Shapes and element types of the dialect's tensors.
#pragma once

#include "support/TensorSpec.h"

#include <mlir/IR/BuiltinTypes.h>
#include <mlir/IR/Value.h>

namespace neb {

using Shape = llvm::SmallVector<int64_t, 4>;

inline mlir::RankedTensorType typeOf(mlir::Value value) {
  return llvm::cast<mlir::RankedTensorType>(value.getType());
}
inline llvm::ArrayRef<int64_t> shapeOf(mlir::Value value) { return typeOf(value).getShape(); }
inline int64_t rankOf(mlir::Value value) { return typeOf(value).getRank(); }
inline int64_t sizeOf(mlir::Value value) { return typeOf(value).getNumElements(); }
inline mlir::Type elementTypeOf(mlir::Value value) { return typeOf(value).getElementType(); }
inline bool isFloat(mlir::Value value) { return elementTypeOf(value).isFloat(); }

/// `type` with other elements. Anything but a tensor comes back as it is, for the verifier to name.
mlir::Type withElementType(mlir::Type type, mlir::Type element);

/// The type as the runtime and the stored formats see it.
TensorSpec specOf(mlir::Type tensorType);
inline int64_t bytesOf(mlir::Value value) { return specOf(value.getType()).bytes(); }

/// The shape to which NumPy's rules broadcast both, if there is one.
std::optional<Shape> broadcastShapes(llvm::ArrayRef<int64_t> a, llvm::ArrayRef<int64_t> b);

/// The results' shapes of the ops of these names. `matmulShape` is empty if the operands disagree.
Shape gatherShape(llvm::ArrayRef<int64_t> input, llvm::ArrayRef<int64_t> indices, int64_t axis);
Shape reduceShape(llvm::ArrayRef<int64_t> input, llvm::ArrayRef<int64_t> axes);
std::optional<Shape> matmulShape(llvm::ArrayRef<int64_t> lhs, llvm::ArrayRef<int64_t> rhs,
                                 bool transposeLhs, bool transposeRhs);

/// The permutation that undoes this one.
Shape inversePermutation(llvm::ArrayRef<int64_t> permutation);

/// A shape as messages show it: `[8, 64]`.
std::string formatShape(llvm::ArrayRef<int64_t> shape);

} // namespace neb
