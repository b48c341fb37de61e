// The graphs of toy jobs. Each function adds one graph to all clouds' bundles.
#pragma once

#include "runtime/format/Layout.h"

namespace neb::sim {

constexpr int64_t kVocabulary = 50;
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
};

/// A random walk over the clouds. `seed` alone decides it, so all buckets share it.
void addBatchGraph(std::vector<proto::Bundle> &bundles, uint64_t seed, const Bucket &bucket);
void addUpdateGraph(std::vector<proto::Bundle> &bundles, bool exchangesNorms);

/// The data's owner learns by itself, and streams to cloud 0, which learns from that.
void addStreamGraph(std::vector<proto::Bundle> &bundles, const Bucket &bucket);
/// Each cloud knows `loss.<its name>`, and cloud 0 the job's loss too.
void addOwnUpdateGraph(std::vector<proto::Bundle> &bundles, CloudId cloud);

} // namespace neb::sim
