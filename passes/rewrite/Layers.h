// A model's linear layers, and the weights that rewrites add to them.
#pragma once

#include "ir/Ops.h"

#include <llvm/ADT/MapVector.h>

namespace neb {

/// How the forward graphs use one parameter.
struct Uses {
  /// The products of activations with it, in order within each graph.
  llvm::SmallVector<MatmulOp> products;
  /// Whether it is stored as [outputs, inputs].
  bool isOutputsFirst = false;
  /// Any other use, such as an embedding's lookup, which a merged adapter would change too.
  bool hasOther = false;

  bool isLinear() const { return !products.empty() && !hasOther; }
};

/// Every parameter, in the module's order.
using Layers = llvm::MapVector<VariableOp, Uses>;

Layers findLayers(mlir::ModuleOp module);

/// Whether the result of `product` comes to an end or to a choice before any other product takes
/// it, as that of the model's head does, or of a router among experts.
bool decides(mlir::Operation *product);

/// A new weight `<matrix>.<role>`.
VariableOp declareFactor(mlir::OpBuilder &ops, VariableOp matrix, FactorRole role,
                         llvm::ArrayRef<int64_t> shape);

} // namespace neb
