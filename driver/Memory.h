// Holds each device to the `memory` that the job gives it: first its stages, and then its code.
#pragma once

#include "bundle/Compilation.h"
#include "runtime/format/Bundle.pb.h"

namespace neb {

/// Says by how much the fullest device is over, and all devices together.
Status checkMemory(const job::Job &job, const bundle::Plan &plan);

/// Generates the code of the bundle's cloud in `folder`, and notes in the plan what it allocates at
/// most. If that is too much, it keeps fewer micro-batches in flight, or else fails.
Status generateCode(bundle::Compilation &compilation, proto::Bundle &bundle,
                    const std::filesystem::path &folder);

} // namespace neb
