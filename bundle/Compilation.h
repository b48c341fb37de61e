// What the plan and the bundles are made from.
#pragma once

#include "bundle/Weights.h"
#include "frontends/job/Batching.h"

namespace neb::bundle {

struct Compilation {
  const job::Job &job;
  job::Manifest data;
  job::Batching batching;
  InitialWeights weights;
  /// The pipeline's output.
  mlir::OwningOpRef<mlir::ModuleOp> module;
  /// What the user was told about the model and should know when reading the plan.
  std::vector<std::string> notes;
  /// With data parallelism between clouds: what `module` was linked from, one for each data set.
  std::vector<Compilation> parts;
  /// Of such a part: the prepared folder that `data` describes.
  std::filesystem::path dataFolder;
};

} // namespace neb::bundle
