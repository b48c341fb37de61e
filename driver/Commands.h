// What `neb-compile` can do with a job.
#pragma once

#include "driver/Options.h"
#include "support/Error.h"

namespace neb {

Status printJob(const JobOptions &options);

Status printPlan(const JobOptions &options, bool asJson);

struct OutputOptions {
  std::filesystem::path folder;
  /// Empty for every cloud.
  std::string cloud;
  /// If not empty, the one data set to prepare.
  std::string dataSet;
  /// The run folders of a run to carry on, if any.
  std::vector<std::filesystem::path> earlierRun;
};

/// Writes the prepared form of the .safetensors data that `outputs.cloud` owns. Each of
/// several data sets gets a folder of its name.
Status prepareData(const JobOptions &options, const OutputOptions &outputs);

/// Writes the plan and the bundles.
Status compileJob(const JobOptions &options, const OutputOptions &outputs);

} // namespace neb
