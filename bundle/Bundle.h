// Writes one cloud's bundle. docs/reference/formats.md describes the folder.
#pragma once

#include "backends/Backends.h"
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

/// What all bundles of a job have in common, but for the run-time values.
proto::Bundle describeJob(const Compilation &compilation, const std::string &planHash,
                          double predictedSeconds);

/// Compiles the stages of `cloud` and fills the empty `folder` with all but the data.
Status writeCloud(const Compilation &compilation, proto::Bundle common, job::CloudId cloud,
                  const std::filesystem::path &folder);

DeviceTarget targetOf(const job::Job &job, job::CloudId cloud);

} // namespace neb::bundle
