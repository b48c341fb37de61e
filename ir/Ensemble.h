// What a job of several models notes on ops.
#pragma once

#include "ir/Ops.h"

namespace neb {

/// On an optimizer: what the names of its weights start with, and a factor on the learning rate.
constexpr llvm::StringLiteral kScopeAttr = "neb.scope";
constexpr llvm::StringLiteral kRateFactorAttr = "neb.rate_factor";

/// On a loss of the kind `output`: the output that counts each row's targets.
constexpr llvm::StringLiteral kTargetsAttr = "neb.targets";
/// On another loss: the input that holds its labels, if that is not `labels`.
constexpr llvm::StringLiteral kLabelsAttr = "neb.labels";

/// On an input: the job's names of the clouds that may hold it, its owner first. It takes the place
/// of the clouds' own access, which can speak of only one data set.
constexpr llvm::StringLiteral kHoldersAttr = "neb.holders";

/// Until placement, on an op that takes what another model put out: the cloud of its own model.
constexpr llvm::StringLiteral kStartsInAttr = "neb.starts_in";

/// An output `stream/x` is to become the input `x` of a model that returns no gradient.
constexpr llvm::StringLiteral kStreamPrefix = "stream/";
/// On the transfer of such an output: the `x`, and the `limit` of that input if it has one.
constexpr llvm::StringLiteral kCarriesAttr = "neb.carries";
constexpr llvm::StringLiteral kLimitAttr = "neb.limit";

/// Empty unless the input names them.
inline llvm::SmallVector<llvm::StringRef> holdersOf(InputOp input) {
  auto holders = input->getAttrOfType<mlir::ArrayAttr>(kHoldersAttr);
  return holders ? llvm::to_vector(holders.getAsValueRange<mlir::StringAttr>())
                 : llvm::SmallVector<llvm::StringRef>();
}

inline bool mayHold(CloudOp cloud, InputOp input) {
  return input->hasAttr(kHoldersAttr) ? llvm::is_contained(holdersOf(input), cloud.getSiteName())
                                      : cloud.mayHoldData();
}

/// The inputs of a paired data set are named `<data>/<tensor>`.
inline bool areOfOneDataSet(InputOp first, InputOp second) {
  auto dataSetOf = [](InputOp input) {
    return input.getName().take_front(input.getName().find('/') + 1);
  };
  return !first->hasAttr(kHoldersAttr) || dataSetOf(first) == dataSetOf(second);
}

inline llvm::StringRef labelsNameOf(LossOp loss) {
  auto name = loss->getAttrOfType<mlir::StringAttr>(kLabelsAttr);
  return name ? name.getValue() : llvm::StringRef(kLabelsInput);
}

} // namespace neb
