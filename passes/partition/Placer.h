// Finds where each op of a forward pass stands, given where the weights are cut.
#pragma once

#include "passes/Placement.h"
#include "passes/analysis/Provenance.h"

#include <llvm/ADT/SetVector.h>

namespace neb {

/// The model's parameters in the order of their first use. All buckets share it, which is what
/// gives them one partition.
using WeightOrder = llvm::SetVector<VariableOp>;

/// Only activations do: not data, masks, weights or tables made of them.
inline bool bearsCompression(mlir::Value value, const Provenance &provenance) {
  Origin origin = provenance[value];
  return isFloat(value) && origin.data && origin.learned && !origin.isRaw();
}

/// A graph without the ops that are repeated wherever they are used: views of weights, and
/// whatever else does not depend on both the data and a weight.
class Skeleton {
public:
  struct Node {
    mlir::Operation *op;
    llvm::SmallVector<int> sources; ///< The earlier nodes whose results it needs.
    llvm::SmallVector<int> weights; ///< The positions of the weights that it reads.
    Inputs rawInputs;               ///< What it sees raw.
  };

  /// Adds to `order` the weights that it meets and `order` lacks.
  Skeleton(GraphOp graph, const mlir::SymbolTable &symbols, WeightOrder &order);

  std::vector<Node> nodes;
};

/// For each segment after the first, the position of its first weight. They do not descend.
using Cuts = llvm::SmallVector<int>;

/// Places skeletons on a route. A weight stays in the segment where it is first placed.
class Placer {
public:
  Placer(Route route, size_t weightCount);

  /// Forgets what it has placed, and starts again with these cuts.
  void cutAt(const Cuts &cuts);

  /// The segment of each node. It stops short at a node that no segment may run.
  std::vector<int> place(const Skeleton &skeleton);
  int segmentOfWeight(int weight) const { return weightSegments[weight]; }

private:
  /// Where the route first comes to the input's owner.
  int segmentOf(InputOp input) const;
  bool mayReach(InputOp input, int segment) const;
  std::optional<int> findSegment(const Skeleton::Node &node, int earliest) const;

  Route route;
  llvm::SmallVector<bool> mayHoldData;
  std::vector<int> weightSegments;
  std::vector<bool> settled;
};

/// Reports that `node` sees raw data after the route has left the last device that may hold it.
mlir::LogicalResult reportStrandedData(const Skeleton::Node &node, const Route &route,
                                       mlir::Location loc);

/// The position of the first weight, from `start` on, that has this name or else fits it as a
/// pattern. It is an error if there is none.
mlir::FailureOr<int> findCut(llvm::StringRef pattern, const WeightOrder &order, int start,
                             mlir::Location loc);

} // namespace neb
