// What a model's training costs, for each node of its skeleton, wherever that node may stand. It is
// measured on a copy that the real passes have lowered, so that no rule of theirs is repeated here.
#pragma once

#include "passes/Cost.h"
#include "passes/Topology.h"
#include "passes/partition/Placer.h"
#include "passes/schedule/Checkpoints.h"

namespace neb::plan {

/// The cost of some nodes, for one micro-batch of the graph's size.
struct Load {
  Work forward, inputGradient, weightGradient;
  double inputBytes = 0;
  /// What the forward pass keeps for the backward pass.
  double savedBytes = 0;
  /// What the input gradients keep for the weight gradients, if those wait.
  double deferredBytes = 0;
  /// What is alive inside a stage: the most at any one node, and what lasts throughout.
  double workingBytes = 0, lastingBytes = 0;

  Load &operator+=(const Load &other);
  /// All three phases, on `scale` times as many tokens.
  Work total(double scale) const;
};

/// Some weights.
struct Holdings {
  /// Their bytes in f32, and those of the ones that train.
  double bytes = 0, trained = 0;
  /// With their gradients, copies and optimizer state: what each replica holds whole, and what the
  /// replicas share out.
  double replicated = 0, sliced = 0;

  Holdings &operator+=(const Holdings &other);
  double residentBytes(int64_t replicas) const { return replicated + sliced / replicas; }
};

/// The costs on the devices of one backend.
struct Profile {
  /// By node. Each point's `savedBytes` are those of its own node.
  std::vector<Load> loads;
  std::vector<ForwardPoint> points;
  /// By node: what its gradient needs at most, beyond all that is saved up to it.
  std::vector<double> overhangs;
  /// A tensor that several nodes save counts with the last. If a cut parts them, it is kept twice.
  struct Shared {
    int64_t first, last;
    double bytes;
  };
  std::vector<Shared> shared;
  /// By weight.
  std::vector<Holdings> weights;
  double boundaryBytes = 0;
  /// Finding the gradient's norm, and then updating, for each byte that trains.
  Work norm, update;
};

struct Workload {
  /// Fails if the graph cannot be differentiated.
  static mlir::FailureOr<std::unique_ptr<Workload>> of(GraphOp graph, const Topology &topology);

  const Profile &on(int device) const { return profiles[profileOfDevice[device]]; }
  /// What a node's result takes on a link with this codec.
  double wireBytes(int node, const Codec &codec) const;

  WeightOrder order;
  Skeleton skeleton;
  /// By node.
  std::vector<bool> hasGradient;
  /// The node of the last product with a weight.
  std::optional<int> head;
  bool evaluates;

private:
  explicit Workload(GraphOp graph);

  std::vector<bool> isActivation;
  std::vector<Profile> profiles;
  std::vector<size_t> profileOfDevice;
};

} // namespace neb::plan
