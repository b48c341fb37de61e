// Which clouds a job trusts with what is made from its data, and which of them receive any.
//
// No cut hides the rows: they can be rebuilt from activations at any depth, from gradients and from
// updates. So whatever depends on a data set counts as that data set, through any weight or sum.
#pragma once

#include "ir/Ops.h"

#include <map>
#include <set>

namespace neb {

struct DataTrust {
  /// Empty if the job's only data set has no name.
  std::string name;
  std::string owner;
  /// The job's `share_with` and `trust`.
  std::vector<std::string> sharedWith, trusted;
  /// Where the job says so, such as `job.toml:5`.
  std::string place;

  bool allows(llvm::StringRef cloud) const;
};

/// Stands on the module. It decides no number, so it is no part of a plan's hash.
struct TrustPolicy {
  /// In the order in which graphs number them.
  std::vector<DataTrust> dataSets;
  /// From a cloud to the one that keeps copies of its checkpoints.
  std::map<std::string, std::string> mirrors;
  /// Nothing leaves this machine, so a lack of trust is no error.
  bool isRehearsal = false;

  void attachTo(mlir::ModuleOp module) const;
  /// Has no data sets if the module states none.
  static TrustPolicy of(mlir::ModuleOp module);
};

/// What reaches one cloud of one data set that it does not own.
struct Exposure {
  enum class Form { Activations, Gradients, Updates, Checkpoints };

  size_t data = 0;
  std::string cloud;
  std::set<Form> forms;
};

llvm::StringRef nameOf(Exposure::Form form);

/// Follows each data set through the finished stages, their variables, relays and mirrors.
std::vector<Exposure> findExposures(mlir::ModuleOp module, const TrustPolicy &policy);

/// For each data set that reaches a cloud which it does not trust: why that matters, and the line
/// that the job would need.
std::vector<std::string> describeMissingTrust(llvm::ArrayRef<Exposure> exposures,
                                              const TrustPolicy &policy);

} // namespace neb
