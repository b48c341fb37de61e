// Writes one cloud's bundle. docs/reference/formats.md describes the folder.
#pragma once

#include "bundle/CloudProgram.h"
#include "bundle/Compilation.h"
#include "runtime/format/Bundle.pb.h"

namespace neb::bundle {

constexpr const char *kStagesFile = "stages.mlir";

/// A digest of all that decides a run's numbers: the program, the initial weights, the data and
/// how it is batched. It leaves out what may change on resume, and each cloud's hardware.
Result<std::string> hashPlan(const Compilation &compilation);

/// Sets what may change without compiling again: the settings, and each cloud's address, key and
/// mirror.
void setRunTimeValues(const job::Job &job, std::span<const std::string> publicKeys,
                      proto::Bundle &bundle);

/// The bundle.pb of a cloud, but for its keys and checksums.
proto::Bundle describeCloud(const Compilation &compilation, job::CloudId cloud);

/// Completes `folder`, which has the cloud's code, with all but the data.
Status writeCloud(const Compilation &compilation, proto::Bundle bundle,
                  const std::filesystem::path &folder);

} // namespace neb::bundle
