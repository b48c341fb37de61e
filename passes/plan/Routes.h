// The orders in which the forward pass might visit the clouds.
#pragma once

#include "passes/Topology.h"
#include "passes/plan/Workload.h"

namespace neb::plan {

/// What is settled about one cut before the search.
struct CutChoice {
  std::optional<int> pinned; ///< The position that the job gave.
  bool relay = false;        ///< Its segment only passes tensors on, and takes no weights.

  bool isOpen() const { return !pinned && !relay; }
};

/// A route, with all that does not depend on its cuts.
struct Tour {
  Tour(const Topology &topology, llvm::SmallVector<int> clouds, size_t weightCount);

  size_t size() const { return clouds.size(); }
  /// Whether it ends where it began, after visiting others.
  bool comesHome() const { return size() > 1 && clouds.back() == clouds.front(); }
  /// The segment that a tensor reaches next on its way to a later one.
  int hop(int from, int to) const { return hops[from * size() + to]; }
  /// The job's names of the clouds, such as `home -> rented -> home`.
  std::string describe() const;

  llvm::SmallVector<int> clouds;
  Route route;
  Placer placer;
  llvm::SmallVector<CutChoice> choices;

private:
  std::vector<int> hops;
};

/// The job's route if it pins one, or else the few with the fastest links, the listed order
/// first. Fails if the job's pins fit none.
mlir::FailureOr<std::vector<Tour>> proposeTours(RouteOp op, const Topology &topology,
                                                const Workload &workload);

/// The data's owner alone, and `tour` without each other cloud that it can do without.
std::vector<Tour> proposeShorterTours(const Tour &tour, const Topology &topology,
                                      const Workload &workload);

/// A relay's cut is that of the segment after it, so that it gets no weights.
void closeRelays(Cuts &cuts, const Tour &tour, int weightCount);

/// Fails unless the job's pins hold with these cuts, and every cloud has weights or may do without.
mlir::LogicalResult checkCuts(RouteOp op, const Tour &tour, const Cuts &cuts,
                              const Workload &workload);

} // namespace neb::plan
