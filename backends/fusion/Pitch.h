// Gives a wide matrix's rows room to start at aligned places, as logits over 50,257 classes need.
#pragma once

#include "backends/fusion/Graph.h"

namespace neb::fusion {

/// A narrower matrix is too small to matter.
constexpr int64_t kLeastAlignedWidth = 1024;

/// Sets the `pitch` of what products read or write within the stage, and changes every layout of
/// those nodes to match. It comes after grouping, and before buffers are planned.
void alignRows(Graph &graph, int64_t alignment);

} // namespace neb::fusion
