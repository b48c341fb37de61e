// Keys that a job sets to no effect. The result is right, but not what the user had in mind.
#pragma once

#include "frontends/job/Job.h"

namespace neb::job {

/// A warning for each, with its place. `steps` is the length of the run.
std::vector<std::string> describeIdleKeys(const Job &job, int64_t steps);

} // namespace neb::job
