// Which rows each step trains on.
#pragma once

#include "runtime/format/Bundle.pb.h"

#include <cstdint>
#include <vector>

namespace neb {

/// Element `position` of a permutation of [0, size) that `seed` and `epoch` select. It is computed
/// by itself, so shuffling takes no memory and a resumed run needs only its step.
uint64_t shuffled(uint64_t position, uint64_t size, uint64_t seed, uint32_t epoch);

/// The rows of step `step` (from 1). An epoch's last batch may be short.
std::vector<uint64_t> rowsOfStep(const proto::Data &data, int64_t step);

} // namespace neb
