// An all-reduce between sites, made of stages, codec ops and transfers.
#pragma once

#include "ir/Builder.h"

namespace neb {

/// One site's part in the sum of one tensor.
struct Term {
  /// A variable of the tensor's type, on the device that gives the term and takes the sum.
  VariableOp like;
  std::function<mlir::Value(Builder &)> give;
  std::function<void(Builder &, mlir::Value sum)> take;
};

/// A variable of the optimizer's state for the weight that `like` is or serves, made if need be.
VariableOp addState(mlir::SymbolTable &symbols, VariableOp like, llvm::StringRef suffix);

/// A number that the runtime gives an update, in the stage that `b` is building.
mlir::Value takeSetting(Builder &b, const llvm::Twine &name);

/// Whether a codec loses enough that what it drops must be added to the next term.
bool needsErrorFeedback(const Codec &codec);

/// How many times the size of its terms each of so many sites sends. It is at most two.
double countCopiesSent(size_t sites);
/// The bytes that a site holds for each byte of its term, if the sum takes these codecs in turn.
double estimateHeldBytes(llvm::ArrayRef<Codec> codecs, size_t sites, bool sitesMayLeave);

/// Fills the empty `graph`. Each site has its terms of the same tensors in the same order.
///
/// Up to three sites each send their terms to all, and add them in one order. More share out the
/// adding: each takes the terms of some rows, and sends all their sum, compressed again. Either way
/// a site restores what it sends as the others do, so all find the same sum. With `feedsBack`, a
/// term takes in what was dropped the last time. If sites may leave, each has a stand-in for its
/// adding. Only the last stages store anything, and they yield.
void buildSumOverSites(GraphOp graph, mlir::SymbolTable &symbols,
                       llvm::ArrayRef<std::vector<Term>> terms, const Codec &codec, bool feedsBack);

} // namespace neb
