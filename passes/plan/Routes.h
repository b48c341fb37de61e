// The orders in which the forward pass might visit the devices.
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
struct CandidateRoute {
  CandidateRoute(const Topology &topology, llvm::SmallVector<int> devices, size_t weightCount);

  size_t size() const { return devices.size(); }
  /// Whether it ends where it began, after visiting others.
  bool comesHome() const { return size() > 1 && devices.back() == devices.front(); }
  /// The segment that a tensor reaches next on its way to a later one.
  int hop(int from, int to) const { return hops[from * size() + to]; }
  /// The job's names of the clouds, such as `home -> rented -> home`.
  std::string describe() const;

  llvm::SmallVector<int> devices;
  Route stops;
  Placer placer;
  llvm::SmallVector<CutChoice> choices;

private:
  std::vector<int> hops;
};

/// The job's route if it pins one, or else the few with the fastest links, the listed order
/// first. Fails if the job's pins fit none.
mlir::FailureOr<std::vector<CandidateRoute>> proposeRoutes(RouteOp op, const Topology &topology,
                                                           const Workload &workload);

/// The data's owner alone, and `route` without each other cloud that it can do without.
std::vector<CandidateRoute> proposeShorterRoutes(const CandidateRoute &route,
                                                 const Topology &topology,
                                                 const Workload &workload);

/// A relay's cut is that of the segment after it, so that it gets no weights.
void closeRelays(Cuts &cuts, const CandidateRoute &route, int weightCount);

/// Fails unless the job's pins hold with these cuts, and every device has weights or may do
/// without. Unless the plan `fits`, the error is left to the check of memory, which says more.
mlir::LogicalResult checkCuts(RouteOp op, const CandidateRoute &route, const Cuts &cuts,
                              const Workload &workload, bool fits);

} // namespace neb::plan
