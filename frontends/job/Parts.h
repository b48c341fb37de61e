// A job with several data sets or models, as the simpler jobs that are compiled one by one.
#pragma once

#include "frontends/job/Job.h"

namespace neb::job {

/// Makes the places of the keys under `from` those of the keys under `to`.
void relocate(Job &job, const std::string &from, const std::string &to);

/// The job with only this one of its data sets, to describe or prepare that.
Job withDataSet(const Job &job, size_t index);

/// With `strategy = "data"`: the job of the cloud that owns data set `index`, were it alone. Its
/// batch is still the whole.
Job jobOfSite(const Job &job, size_t index);

/// The same clouds as a pipeline on the first data set, to compare with.
Job asPipeline(const Job &job);

/// A job for each loss: the model that has it, after the models that its gradient reaches, on a
/// pinned route through their clouds. Its first data set draws the rows, and the others are paired
/// with that. If there are several parts, all stream to the last, which has no data set.
std::vector<Job> splitByLoss(const Job &job);

/// The jobs that are compiled apart: one for each loss or each data-parallel cloud, or else `job`.
std::vector<Job> splitIntoParts(const Job &job);

/// Deals out a batch in proportion to `weights`. Each data set gets at least one row, which
/// `batchSize` allows, and at most its `rows`.
std::vector<int64_t> shareBatch(int64_t batchSize, std::span<const int64_t> rows,
                                std::span<const double> weights);

} // namespace neb::job
