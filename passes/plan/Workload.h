// What a model's training costs, for each node of its skeleton, wherever that node may stand.
#pragma once

#include "passes/Cost.h"
#include "passes/partition/Placer.h"

namespace neb::plan {

/// The cost of some nodes, for one micro-batch of the graph's size.
struct Load {
  Work forward, inputGradient, weightGradient;
  /// What the forward pass keeps for the backward pass.
  double savedBytes = 0;
  /// What the input gradients keep for the weight gradients, if those wait.
  double deferredBytes = 0;
  double largestBytes = 0;

  Load &operator+=(const Load &other);
  /// All three phases, on `scale` times as many tokens.
  Work total(double scale) const;
};

/// The bytes of some weights.
struct Holdings {
  double trained = 0, frozen = 0;

  Holdings &operator+=(const Holdings &other);
};

struct Workload {
  /// Fails if the graph cannot be differentiated.
  static mlir::FailureOr<std::unique_ptr<Workload>> of(GraphOp graph);

  /// What a node's result takes on a link with this codec.
  double wireBytes(int node, const Codec &codec) const;
  /// The memory that weights, their gradients and a replica's part of their optimizer state take.
  double storedBytes(const Holdings &holdings, int64_t replicas) const;
  /// Finding the gradient's norm, and then updating.
  static Work normWork(const Holdings &holdings) { return {.weightBytes = holdings.trained}; }
  Work updateWork(const Holdings &holdings) const;

  WeightOrder order;
  Skeleton skeleton;
  /// By node.
  std::vector<Load> loads;
  std::vector<bool> hasGradient;
  /// By weight.
  std::vector<Holdings> weights;
  /// The node of the last product with a weight.
  std::optional<int> head;
  /// About what crosses a narrow point, uncompressed.
  double boundaryBytes = 0;

private:
  explicit Workload(GraphOp graph);
  mlir::LogicalResult measure(GraphOp graph);

  std::vector<bool> isActivation;
  int optimizerStates = 0;
  bool isRounded = false;
};

} // namespace neb::plan
