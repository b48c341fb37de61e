// Reads the plan off the finished program.
#pragma once

#include "driver/Import.h"

namespace neb {

/// The module of `lowered` has been through the pipeline.
bundle::Plan makePlan(const job::Job &job, const ImportedJob &lowered);

/// Adds the plan of the same clouds as a pipeline to the alternatives, or notes why there is none.
void compareWithPipeline(bundle::Plan &plan, const Result<bundle::Plan> &pipeline);

} // namespace neb
