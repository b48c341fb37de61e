// Predicts a step's time by playing the runtime's scheduling rules with estimated costs. The
// planner plays sketches of its candidates, and the plan plays the stages that were really made.
// test/sim/PredictionTest.cpp holds it to the engine, and so it includes nothing of MLIR or LLVM.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace neb::plan {

/// A run of a stage, or a message.
///
/// A message's ends are the devices of the stages that it needs and of those that need it. With a
/// lane between two clouds, it takes its turn there, and its stage needs the receiver's credit.
/// With a lane within one cloud it is a copy, which occupies the receiving device. Without a lane
/// it only takes its time, and may have several ends.
struct Activity {
  std::optional<int> device; ///< Of a stage.
  std::optional<int> lane;   ///< Of a message. Any number below the count of devices, squared.
  double seconds = 0;
  /// How long after the lane is free again a message arrives.
  double latency = 0;
  int64_t priority = 0;
  bool yields = false;
  /// Earlier activities of the same flow.
  std::vector<int> needs;
};

/// What one run of a graph does. A micro-batch's first stage is in the cloud that owns its data,
/// and the buckets of a data set list their stages alike.
using Flow = std::vector<Activity>;

struct Device {
  int cloud = 0; ///< The index of its cloud's first device.
  int64_t replicas = 1;
  int64_t inFlight = 1; ///< Per replica.
};

struct Step {
  std::vector<Device> devices;
  /// By data set, in the order in which they run.
  std::vector<std::vector<const Flow *>> microBatches;
  /// In order. The replicas run each side by side, so its times are those of one replica, with the
  /// collectives that it waits for.
  std::vector<const Flow *> updates;

  /// The count of its activities.
  size_t size() const;
};

/// The seconds from one step's end to the next one's, in the steady state. Infinite if the engine
/// would hang, as it can if stages yield and some window is too small for a whole step.
double simulate(const Step &step);

/// How many of `count` micro-batches each bucket runs, given its share of them.
std::vector<int64_t> apportion(std::span<const double> shares, int64_t count);

} // namespace neb::plan
