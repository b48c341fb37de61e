// The graphs of toy jobs. Each function adds one graph to all clouds' bundles.
#pragma once

#include "runtime/format/Layout.h"

#include <span>

namespace neb::sim {

constexpr int64_t kVocabulary = 50;
constexpr int64_t kWidth = 6; ///< Of the longest rows.
inline const TensorSpec kVariableSpec{DType::F32, {4}};

/// Every cloud has these variables, and then an accumulator for each of its stages.
enum : uint32_t { kWeight, kBuffer, kMoment, kFirstAccumulator };

void addVariable(proto::Bundle &bundle, const std::string &name, proto::Variable::Kind kind);

inline bool isFrozen(const proto::Bundle &bundle) {
  return bundle.variables(kWeight).kind() == proto::Variable::BUFFER;
}

struct Bucket {
  proto::Graph::Kind kind = proto::Graph::UPDATE;
  size_t data = 0;
  int64_t rows = 0, width = 0;
  int64_t pairedWidth = 0; ///< If data set 1, which is named "target", is paired with this one.
  bool isLocal = false;    ///< Its stages are all in the cloud that owns its data.
};

/// A random walk over the clouds. `seed` alone decides it, so all buckets share it.
void addBatchGraph(std::vector<proto::Bundle> &bundles, uint64_t seed, const Bucket &bucket);
void addUpdateGraph(std::vector<proto::Bundle> &bundles, bool exchangesNorms);

/// Each cloud sends so many tensors to its neighbours, and changes `kMoment` by what it sends and
/// gets. The graph runs in the steps that `when` gives.
void addExchangeGraph(std::vector<proto::Bundle> &bundles, const std::vector<TensorSpec> &tensors,
                      const proto::Graph &when = {});

/// As that, with a delay. An update notes each cloud's weight in a new variable, and what crosses
/// follows from that alone.
void addDelayedExchange(std::vector<proto::Bundle> &bundles, const TensorSpec &tensor,
                        const proto::Graph &when);

struct Place {
  CloudId cloud = 0;
  uint32_t device = 0;
};
enum class Schedule { ForwardOnly, DeferredWeights, GPipe };
inline const TensorSpec kActivationSpec{DType::F32, {256}};

/// The stages that the compiler makes of a route, for one row, but without variables.
void addPipelineGraph(std::vector<proto::Bundle> &bundles, size_t data,
                      std::span<const Place> route, Schedule schedule);

/// The data's owner learns by itself, and streams to cloud 0, which learns from that.
void addStreamGraph(std::vector<proto::Bundle> &bundles, const Bucket &bucket);
/// Each cloud knows `loss.<its name>`, and cloud 0 the job's loss too.
void addOwnUpdateGraph(std::vector<proto::Bundle> &bundles, CloudId cloud);

} // namespace neb::sim
