// The stages and transfers that a candidate would lead to, found without building them.
#pragma once

#include "passes/plan/Estimator.h"
#include "passes/plan/Simulation.h"

namespace neb::plan {

class Sketch {
public:
  /// Empty if the cuts leave raw data stranded.
  static std::optional<Sketch> of(const Candidate &candidate, const Estimator &estimator);

  /// A micro-batch of `scale` times the workload's tokens. `recomputes` is by device.
  Flow microBatch(double scale, llvm::ArrayRef<bool> recomputes) const;
  Flow update() const;

  /// Whether a segment's input gradients go ahead of its weight gradients.
  bool defers(int segment, bool recomputes) const;

  struct Segment {
    Load load;
    Holdings holdings;
    bool returnsGradients = false;
    /// What it holds only while a stage runs, and the activations that it receives.
    double messageBytes = 0, receivedBytes = 0;
    /// What waits for each micro-batch to be copied to or from another device of its cloud.
    double copyBytes = 0;
  };

  /// What a segment holds if it recomputes: at its checkpoints, and at most while it runs.
  struct Stretches {
    double keptBytes = 0, workingBytes = 0;
  };
  Stretches stretchesOf(int segment, int64_t inFlight) const;

  std::vector<Segment> segments;
  /// Whether the last layer stands where the labels may not be; its gradient would spell them out.
  bool exposesLabels = false;

private:
  /// All that goes from one segment to a later one, and comes back.
  struct Crossing {
    std::optional<int> link; ///< Unset within one device.
    double forwardBytes = 0, backwardBytes = 0;
    double weightBytes = 0; ///< Of tied weights, which cross whole each way.
    double codedBytes = 0;  ///< Before their codecs.
    bool isWithinCloud = false, hasGradient = false;
  };

  Sketch(const Candidate &candidate, const Estimator &estimator)
      : segments(candidate.route->size()), candidate(candidate), estimator(estimator),
        points(segments.size()), overhangs(segments.size()) {}

  /// Calls `visit` for each hop between two segments that has not carried this tensor yet.
  void cross(int tensor, int from, int to,
             llvm::function_ref<void(Crossing &, Segment &sender, Segment &receiver)> visit);
  void sendNode(int node, int from, int to);
  void sendWeight(int weight, int from, int to);
  const Profile &profileOf(int segment) const {
    return estimator.workload.on(candidate.route->devices[segment]);
  }
  int addMessage(Flow &flow, const Crossing &crossing, int from, int to, double bytes,
                 int source) const;

  const Candidate &candidate;
  const Estimator &estimator;
  /// By segment.
  std::vector<std::vector<ForwardPoint>> points;
  std::vector<std::vector<double>> overhangs;
  std::map<std::pair<int, int>, Crossing> crossings;
  /// The segment at which a tensor first reached a device.
  llvm::DenseMap<std::pair<int, int>, int> arrivals;
};

/// The devices as `simulate` takes them, each with its number of micro-batches in flight.
std::vector<Device> listDevices(const Topology &topology, llvm::ArrayRef<int64_t> inFlight);

} // namespace neb::plan
