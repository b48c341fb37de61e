// The speed of the machine that compiles, for the clouds that the job says nothing more of.
#pragma once

#include "frontends/job/Job.h"

namespace neb {

/// Takes each cloud that computes on its own processor and is without a `speed` or a `target` to be
/// like this machine, unless several owners compile the job, who must all arrive at one plan.
/// Speeds that `earlierPlan` assumed stand, so that compiling a job again keeps its plan.
void assumeSpeeds(job::Job &job, const std::filesystem::path &earlierPlan);

} // namespace neb
