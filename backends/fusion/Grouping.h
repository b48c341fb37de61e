// Decides which nodes share a kernel, and in which order kernels and calls run.
#pragma once

#include "backends/fusion/Graph.h"

namespace neb::fusion {

/// What a kernel loops over. Each member of a kernel has a value for every element of its domain,
/// or one for every row. So a row's values never leave the cache between reductions.
struct Domain {
  int64_t rows = 1;
  int64_t columns = 1;

  static Domain of(Sizes shape);
  /// How a kernel over this domain walks a layout with a value for each element or for each row.
  Addressing address(const Layout &layout) const {
    return layout.addressing(columns > 1 && layout.elements() > rows);
  }
  bool operator==(const Domain &) const = default;
};

/// One kernel, the results of one call, or those of several products with one left-hand side.
struct Group {
  Domain domain;
  llvm::SmallVector<NodeId> members; ///< Ascending.
  llvm::SmallVector<NodeId> stored;  ///< The members that must reach memory.
};

/// The groups of all the nodes that an output needs, in the order to run them.
std::vector<Group> formGroups(const Graph &graph);

} // namespace neb::fusion
