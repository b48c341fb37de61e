// What bundles are written from.
#pragma once

#include "bundle/Plan.h"
#include "bundle/Weights.h"

namespace neb::bundle {

struct DataSet {
  std::string name;
  job::CloudId owner = 0;
  job::Manifest manifest;
  /// The prepared folder, which may hold only the manifest. Empty if nothing is prepared.
  std::filesystem::path folder;
  int64_t batchSize = 0;
  /// Whether its rows go side by side with those of the data set before it.
  bool isPaired = false;
};

struct Compilation {
  job::Job job;
  /// In the order in which graphs number them.
  std::vector<DataSet> data;
  InitialWeights weights;
  /// The pipeline's output.
  mlir::OwningOpRef<mlir::ModuleOp> module;
  Plan plan;
};

} // namespace neb::bundle
