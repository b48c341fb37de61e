// Holds each device to the `memory` that the job gives it.
#pragma once

#include "bundle/Compilation.h"
#include "runtime/format/Bundle.pb.h"

namespace neb {

/// For a device that comes near its limit only the generated code can tell. This generates that,
/// and keeps fewer micro-batches in flight if it must and may. It returns what each such device
/// allocates at most. It covers all clouds, so that a plan and each owner's bundles agree.
Result<llvm::StringMap<int64_t>> fitTightDevices(const bundle::Compilation &compilation);

/// Says by how much the fullest device is over, and all devices together. `fittingSettings` are
/// those with which the job is known to fit, if any.
Status checkMemory(const job::Job &job, const bundle::Plan &plan,
                   std::string_view fittingSettings = "");

/// Generates the code of the bundle's cloud in `folder`, notes in the plan what it allocates at
/// most, and checks that.
Status generateCode(bundle::Compilation &compilation, const proto::Bundle &bundle,
                    const std::filesystem::path &folder);

} // namespace neb
