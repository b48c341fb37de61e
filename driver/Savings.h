// The settings that make a job need less memory, for the error of one that does not fit.
#pragma once

#include "frontends/job/Job.h"

namespace neb {

struct Saving {
  /// As a job file would have them.
  std::string settings;
  job::Job job;
};

/// The job with each such setting that it lacks, from the one that changes its result least.
std::vector<Saving> listSavings(const job::Job &job);

} // namespace neb
