// What the plan and the bundles are made from.
#pragma once

#include "bundle/Weights.h"
#include "frontends/job/Batching.h"

namespace neb::bundle {

struct DataSet {
  std::string name;
  /// The name of the cloud.
  std::string owner;
  job::Manifest manifest;
  /// The prepared folder, which may hold only the manifest. Empty if nothing is prepared.
  std::filesystem::path folder;
  int64_t batchSize = 0;
  /// Whether its rows go side by side with those of the data set before it.
  bool isPaired = false;
};

struct Compilation {
  job::Job job;
  /// In the order of the bundles. Empty for a part that takes streams.
  std::vector<DataSet> data;
  job::Batching batching;
  InitialWeights weights;
  /// The pipeline's output.
  mlir::OwningOpRef<mlir::ModuleOp> module;
  /// What the user was told about the model and should know when reading the plan.
  std::vector<std::string> notes;
  /// What `module` was linked from, if it was: a part for each data-parallel cloud or each loss.
  std::vector<Compilation> parts;
};

} // namespace neb::bundle
