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

/// A variable of the optimizer's state for the weight that `like` is or serves, made if need be.
VariableOp addState(mlir::SymbolTable &symbols, VariableOp like, llvm::StringRef suffix);

/// Whether a codec loses enough that what it drops must be added to the next term.
bool needsErrorFeedback(const Codec &codec);

/// The bytes that a cloud holds for each byte of its term, if the sum takes these codecs in turn.
double estimateHeldBytes(llvm::ArrayRef<Codec> codecs, size_t clouds);

/// Fills the empty `graph`. Each of `clouds` has its terms of the same tensors in the same order.
///
/// Every term is compressed once and reaches every cloud, if need be through others. A cloud
/// restores its own as it does the others', and adds them in one order, so all find the same sum.
/// With `feedsBack`, a term takes in what was dropped from the one before.
void buildSumOverClouds(GraphOp graph, mlir::SymbolTable &symbols, llvm::ArrayRef<DeviceOp> clouds,
                        llvm::ArrayRef<std::vector<Term>> terms, const Codec &codec,
                        bool feedsBack);

} // namespace neb
