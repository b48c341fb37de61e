// What data parallelism notes on ops, for the bundle.
#pragma once

#include "ir/Ops.h"

namespace neb {

/// On a stage that each replica runs on its own slices, and on the variables that are such slices.
constexpr llvm::StringLiteral kSlicedAttr = "neb.sliced";
constexpr llvm::StringLiteral kSliceOfAttr = "neb.slice_of";

/// On a graph: the index of the data set that it takes.
constexpr llvm::StringLiteral kDataAttr = "neb.data";
/// On an update graph that runs only in the steps that this divides, and in the last.
constexpr llvm::StringLiteral kPeriodAttr = "neb.period";
/// On a cloud that owns a data set: its part of the batch's rows.
constexpr llvm::StringLiteral kBatchShareAttr = "neb.batch_share";

/// On a variable of which several clouds have a copy, each with a symbol of its own.
constexpr llvm::StringLiteral kStoredNameAttr = "neb.name";

/// A variable's name in the model and in files.
inline llvm::StringRef storedNameOf(VariableOp variable) {
  auto name = variable->getAttrOfType<mlir::StringAttr>(kStoredNameAttr);
  return name ? name.getValue() : variable.getName();
}

} // namespace neb
