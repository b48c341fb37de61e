// For a device that `roundsResults`: what its products and attention give is never held in f32.
#pragma once

#include "passes/precision/Roundings.h"

namespace neb {

/// Lets a gate's gradient compute the activation again, from the input that it reads anyway.
void repeatActivations(llvm::ArrayRef<mlir::Operation *> ops);

/// Finds, among `ops`, the products with a weight and the sums of such, and puts each sum's
/// cheapest terms first. It must come before any rounding.
llvm::SmallVector<mlir::Value> arrangeProductSums(llvm::ArrayRef<mlir::Operation *> ops,
                                                  const Roundings &roundings);

/// `ops` must have their factors rounded.
void roundResults(llvm::ArrayRef<mlir::Operation *> ops, llvm::ArrayRef<mlir::Value> productSums,
                  Roundings &roundings);

} // namespace neb
