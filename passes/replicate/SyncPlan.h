// How data-parallel sites sync: the codecs, the fragments and the delay.
#pragma once

#include "ir/Ops.h"
#include "support/Codec.h"

#include <map>

namespace neb {

/// The name of the cloud that owns the data on which `device` works.
llvm::StringRef siteOf(DeviceOp device);

struct SyncPlan {
  std::map<int64_t, Codec> codecs; ///< By their first step.
  /// The indices of the weights in each fragment.
  std::vector<std::vector<size_t>> fragments;
  int64_t delay = 0;
};

/// Settles what `request` and the links between sites leave open, and writes that there. `sizes`
/// are those of the trained weights.
SyncPlan planSync(ExchangeOp request, llvm::ArrayRef<int64_t> sizes, size_t sites);

} // namespace neb
