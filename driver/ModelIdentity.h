// What a checkpoint must have been trained with, to be exported or carried on under a job.
#pragma once

#include "driver/OpenJob.h"
#include "runtime/checkpoint/CarryOver.h"

namespace neb {

/// Unlike a plan's hash, this depends on no data, cloud or release. Call it before importing.
Result<ModelIdentity> identifyModel(const job::Job &job, const OpenModels &models);

/// Checks that these `step-N` folders, one of each cloud, come from one run of the job's model.
Status checkCheckpoints(const JobOptions &options,
                        std::span<const std::filesystem::path> checkpoints, bool comparesWeights);

} // namespace neb
