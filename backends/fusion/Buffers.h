// Gives each stored node its memory.
#pragma once

#include "backends/fusion/Grouping.h"

namespace neb::fusion {

/// Sets the place of every buffer that `groups` store to, and returns the scratch bytes needed.
/// A kernel's result takes over an operand that dies there, and the other buffers share an arena
/// by their lifetimes.
int64_t planBuffers(Graph &graph, llvm::ArrayRef<Group> groups);

} // namespace neb::fusion
