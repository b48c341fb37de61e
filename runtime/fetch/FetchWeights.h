// Gets the weights that a bundle names in place of holding them.
#pragma once

#include "runtime/format/Fetched.h"

#include <atomic>

namespace neb {

struct FetchOptions {
  /// Where the tensors are kept.
  std::filesystem::path folder;
  /// If there are any, they have the files of the job's models, and nothing is downloaded.
  std::vector<std::filesystem::path> weights;
};

/// Makes each tensor that the folder lacks or holds damaged. Whatever ends it early, a later call
/// keeps the tensors that are done and the bytes that have arrived.
Status fetchWeights(const proto::Bundle &bundle, const FetchOptions &options,
                    const std::atomic<bool> &stop);

} // namespace neb
