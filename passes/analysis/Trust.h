// Which clouds a job trusts with what is made from its data, and which of them receive any.
//
// No cut hides the rows: they can be rebuilt from activations at any depth, from gradients and from
// updates. So whatever depends on a data set counts as that data set, through any weight or sum.
#pragma once

#include "ir/Ops.h"

#include <set>

namespace neb {

/// What reaches one cloud of one data set that it does not own.
struct Exposure {
  enum class Form { Activations, Gradients, Updates, Checkpoints };

  DataSetOp data;
  std::string cloud;
  std::set<Form> forms;
};

llvm::StringRef nameOf(Exposure::Form form);

/// Follows each data set through the finished stages, their variables, relays and mirrors.
std::vector<Exposure> findExposures(mlir::ModuleOp module);

/// For each data set that reaches a cloud which it does not trust: why that matters, and the line
/// that the job would need.
std::vector<std::string> describeMissingTrust(mlir::ModuleOp module,
                                              llvm::ArrayRef<Exposure> exposures);

} // namespace neb
