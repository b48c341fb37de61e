// What `neb-compile` can do with a job.
#pragma once

#include "support/Error.h"
#include "tools/neb-compile/Options.h"

namespace neb {

Status printJob(const JobOptions &options);

/// Writes the prepared form of .safetensors data to `folder`.
Status prepareData(const JobOptions &options, const std::filesystem::path &folder);

Status printPlan(const JobOptions &options, bool asJson);

/// Writes the plan and the bundle of `cloud`, or of every cloud if that is empty.
Status compileJob(const JobOptions &options, const std::filesystem::path &folder,
                  const std::string &cloud);

} // namespace neb
