// A frozen weight that is held in fewer bits than its product takes. The IR widens it by an op of
// its own, and a backend does that inside the product, a part at a time:
//
//   %held = neb.read @w : tensor<64x36xi8>
//   %wide = neb.unpack %held {bits = 4} : (tensor<64x36xi8>) -> tensor<64x64xf32>
//   %y = neb.matmul %x, %wide {transpose_rhs}
#pragma once

#include "ir/Ops.h"

namespace neb {

inline bool isRounding(mlir::Operation *op) {
  return llvm::isa<ConvertOp>(op) && elementTypeOf(op->getResult(0)).isBF16();
}

/// Where a sum of at most so many products of bf16 is only read rounded, a backend may round it
/// after each term.
constexpr size_t kMostRoundedTerms = 6;

/// Whether `op` unpacks matrices that were just read, or converts them from 16 bits.
inline bool widensWeight(mlir::Operation *op) {
  if (!llvm::isa_and_present<ConvertOp, UnpackOp>(op))
    return false;
  mlir::Value held = op->getOperand(0);
  mlir::Type element = elementTypeOf(held);
  return held.getDefiningOp<ReadOp>() && (rankOf(held) == 2 || rankOf(held) == 3) &&
         (llvm::isa<UnpackOp>(op) ||
          ((element.isF16() || element.isBF16()) && elementTypeOf(op->getResult(0)).isF32()));
}

/// Whether this is a use that can widen a matrix as it goes.
inline bool takesAsHeld(mlir::OpOperand &use) {
  if (auto routed = llvm::dyn_cast<RoutedMatmulOp>(use.getOwner()))
    return use == routed.getRhsMutable();
  auto product = llvm::dyn_cast<MatmulOp>(use.getOwner());
  return product && use == product.getRhsMutable() && !product.getTransposeLhs() &&
         rankOf(use.get()) == 2;
}

/// Whether `op` widens a weight for such uses alone, so that its result is never in memory.
inline bool isWidenedInProducts(mlir::Operation *op) {
  return widensWeight(op) && llvm::all_of(op->getUses(), takesAsHeld);
}

} // namespace neb
