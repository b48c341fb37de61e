// An all-reduce between clouds, made of stages, codec ops and transfers.
#pragma once

#include "ir/Builder.h"

namespace neb {

/// One cloud's part in the sum of one tensor.
struct Term {
  /// A variable of the tensor's type, on the device that gives the term and takes the sum.
  VariableOp like;
  std::function<mlir::Value(Builder &)> give;
  std::function<void(Builder &, mlir::Value sum)> take;
};

/// A variable of the optimizer's state for the weight that `like` is or serves.
VariableOp addState(mlir::SymbolTable &symbols, VariableOp like, llvm::StringRef suffix);

/// Fills the empty `graph`. Each of `sites` has its terms of the same tensors in the same order.
///
/// Every term is compressed once and reaches every cloud, if need be through others. A cloud
/// restores its own as it does the others', and adds them in one order, so all find the same sum.
void buildSumOverClouds(GraphOp graph, mlir::SymbolTable &symbols, llvm::ArrayRef<CloudOp> sites,
                        llvm::ArrayRef<std::vector<Term>> terms, const Codec &codec);

} // namespace neb
