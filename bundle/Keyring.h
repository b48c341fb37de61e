// The keys that the compiler issues to clouds that bring none of their own.
#pragma once

#include "frontends/job/Job.h"

namespace neb::bundle {

/// Stands beside every private key that the compiler issues, so that none is committed by mistake.
constexpr const char *kGitIgnoreFile = ".gitignore";

/// The public key of each cloud: the job's, one issued into the output `folder` before, or a new
/// one. A private key waits in a folder of its own until its cloud has a bundle.
Result<std::vector<std::string>> issueKeys(const job::Job &job,
                                           const std::filesystem::path &folder);

/// Moves each waiting key into its cloud's bundle, if `folder` has that by now.
Status deliverKeys(const job::Job &job, const std::filesystem::path &folder);

void dropWaitingKeys(const std::filesystem::path &folder);

} // namespace neb::bundle
