// A job whose data is .safetensors files, which the compiler describes and prepares itself.
#pragma once

#include "frontends/job/Job.h"
#include "frontends/job/Manifest.h"

namespace neb::job {

/// The manifest that `prepareTensors` would write, without its digests.
Result<Manifest> describeTensors(const Job &job);

/// Joins each split's files, holds out `eval_fraction`, and writes a prepared folder.
Result<Manifest> prepareTensors(const Job &job, const std::filesystem::path &folder);

} // namespace neb::job
