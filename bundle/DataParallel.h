// Data parallelism between clouds. Each cloud's job is compiled as if it were alone, and the
// results are linked and given an exchange of updates.
#pragma once

#include "bundle/Plan.h"

namespace neb::bundle {

/// `parts` has an entry for each of the job's data sets.
Result<Compilation> linkClouds(const job::Job &job, std::vector<Compilation> parts);

/// What `makePlan` gives for such a compilation.
Result<Json> makeDataParallelPlan(const Compilation &compilation);

/// Adds the plan of the same clouds as a pipeline to the alternatives, or why there is none.
void compareWithPipeline(Json &plan, const Result<Json> &pipeline);

} // namespace neb::bundle
