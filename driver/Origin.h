// What a run's checkpoints must remember, so that `nebula export` needs neither the data nor a
// branch that may have moved. It rides in `proto::Bundle::model`, under keys that start with
// "origin."; docs/reference/formats.md lists them.
#pragma once

#include "driver/OpenJob.h"
#include "runtime/checkpoint/CarryOver.h"

namespace neb {

/// Each cloud's origin. Only a data set's owner learns its class names. `sources` is what Python
/// says of the models' files, and `earlier` are the checkpoints that the run goes on from, if any.
Result<std::map<job::CloudId, ModelIdentity>>
recordOrigins(const OpenJob &source, const std::string &sources,
              std::span<const std::filesystem::path> earlier);

/// Checks that a checkpoint's origin is undamaged, and that the job's graphs are the run's.
Status checkOrigin(const std::filesystem::path &checkpoint, const job::Job &job);

} // namespace neb
