// A job of several models. What each loss trains is compiled apart, and the streams between those
// parts are linked.
#pragma once

#include "bundle/Plan.h"
#include "bundle/Timeline.h"

namespace neb::bundle {

/// `parts` are those of `job::splitByLoss`.
Result<Compilation> linkModels(const job::Job &job, std::vector<Compilation> parts);

/// The graphs of a typical step, the updates last.
llvm::SmallVector<GraphOp> typicalStepOfModels(const Compilation &compilation);

/// Streams run ahead across steps, so the pace is that of the slowest part, cloud or link.
StepTime predictStepOfModels(const Compilation &compilation, llvm::ArrayRef<GraphOp> step);

/// The plan's `models`.
Json describeModels(const Compilation &compilation);

} // namespace neb::bundle
