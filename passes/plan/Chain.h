// The model as a chain of weights, which is near enough to the truth to find good cuts at once.
#pragma once

#include "passes/plan/Estimator.h"

namespace neb::plan {

class Chain {
public:
  explicit Chain(const Estimator &estimator);

  /// The positions worth cutting at, in order: of those with about the same work before them, the
  /// one that least crosses.
  llvm::ArrayRef<int> narrowPoints() const { return points; }

  /// Cuts that even out the devices' and links' times, within the devices' memory.
  Cuts balance(const Candidate &candidate) const;

  /// If a rewrite has made a place to cut at, pins the nearest open cut of `candidate` to it.
  void pinMarkedCut(CandidateRoute &route, Candidate candidate) const;

private:
  class Balancer;

  void dropWidePoints();

  const Estimator &estimator;
  /// For each node, the first position that has all the weights that it depends on before it.
  std::vector<int> levels;
  /// For each position, the nodes whose results cross it.
  std::vector<llvm::SmallVector<int>> crossing;
  std::vector<double> crossingBytes;
  llvm::SmallVector<int> points;
  std::optional<int> marked;
};

} // namespace neb::plan
