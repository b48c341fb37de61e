// A job with `strategy = "data"`, as the jobs that it is made of.
#pragma once

#include "frontends/job/Job.h"

namespace neb::job {

/// The job of the cloud that owns data set `index`, were it alone. Its batch is still the whole.
Job jobOfOneCloud(const Job &job, size_t index);

/// A job whose data is what `cloud` owns, as `--cloud` names it. An empty name will do for any job
/// with one data set.
Result<Job> withDataOf(const Job &job, std::string_view cloud);

/// The same clouds as a pipeline on the first data set, to compare with.
Job asPipeline(const Job &job);

/// Deals out a batch in proportion to the data sets' rows, so that their epochs end together. Each
/// gets at least one row; `batchSize` allows that.
std::vector<int64_t> shareBatch(int64_t batchSize, std::span<const int64_t> rows);

} // namespace neb::job
