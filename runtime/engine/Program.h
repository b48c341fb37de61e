// A bundle's graphs, arranged once so that a step only counts down and adds offsets.
//
// Values with the same source and the same readers are born and die together, so they share a
// block, each at a planned offset. A micro-batch takes the block from a pool when the source runs
// and returns it when the last reader has. So activations kept for a late weight gradient hold on
// to nothing else, and once the pools have grown, a step allocates no device memory.
#pragma once

#include "runtime/format/Layout.h"

#include <map>
#include <set>
#include <vector>

namespace neb {

struct PoolPlan {
  /// How long a task may hold a block, from the shortest to the longest.
  enum class Lifetime {
    Never,    ///< It has inputs that no stage reads.
    Alone,    ///< Within one stage or one update, so that no other task holds one meanwhile.
    InWindow, ///< From one stage to another. The task keeps its place in the device's window.
  };

  size_t device = 0;
  size_t bytes = 0; ///< Of each block. Buckets share pools, so it is that of the largest.
  Lifetime lifetime = Lifetime::Never;
};

struct BlockPlan {
  size_t pool = 0;
  int readers = 0; ///< Stages.
  std::vector<uint32_t> values;
};

struct ValuePlan {
  TensorSpec spec;
  size_t block = 0;
  size_t offset = 0;
  const proto::Input *input = nullptr;      ///< Set if it is an input,
  const proto::Transfer *receive = nullptr; ///< or if it comes from another cloud.
  std::vector<size_t> readers;
};

struct StagePlan {
  /// Null for the stage that the plan adds to await the received values that only outputs take.
  const proto::Stage *stage = nullptr;
  size_t nameId = 0;
  int priority = 0;
  size_t device = 0;
  int prerequisites = 0; ///< The stages and transfers that it waits for.
  std::vector<size_t> successors;
  std::vector<size_t> readBlocks;
  std::vector<size_t> writtenBlocks;
  std::map<CloudId, std::vector<const proto::Transfer *>> sends;
  std::vector<const proto::Output *> outputs;

  bool yields() const { return stage && stage->yields(); }
};

struct GraphPlan {
  const proto::Graph *graph = nullptr;
  uint32_t index = 0; ///< In the bundle.
  std::vector<ValuePlan> values;
  std::vector<BlockPlan> blocks;
  std::vector<StagePlan> stages;
  std::map<uint32_t, uint32_t> receivedValues; ///< By transfer id.
};

/// Points into its bundle, which must have passed `checkBundle`.
struct Program {
  explicit Program(const proto::Bundle &bundle);

  /// The most micro-batches of one replica that may be alive in the cloud.
  size_t inFlightInCloud() const;
  /// The most blocks of a pool that one replica's tasks hold at once.
  size_t mostBlocks(const PoolPlan &pool) const;

  Layout layout;
  /// By device: the most micro-batches of one replica that may be alive on it.
  std::vector<size_t> inFlight;
  std::vector<GraphPlan> graphs;
  size_t stageNames = 0;
  /// By stage name: those of other data sets' stages that add to one of its accumulators.
  std::vector<std::set<size_t>> conflicts;
  std::vector<PoolPlan> pools;
};

} // namespace neb
