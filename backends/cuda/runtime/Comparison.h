// Runs both ways of a choice on the same seeded numbers.
#pragma once

#include "backends/cuda/runtime/Executor.h"

namespace neb::cuda {

/// Returns how far apart they come, in the output where that is furthest: the norm of the
/// difference over that of Nebula's own result. It is NaN if a way leaves one. No stage may have
/// run yet.
Result<double> compareWays(Gpu &gpu, Executor &executor, const format::Stage &stage,
                           const format::Choice &choice);

} // namespace neb::cuda
