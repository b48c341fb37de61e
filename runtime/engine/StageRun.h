// The compute executor's job: bring a stage's operands to the device, run it, and take away what
// leaves the cloud or the graph.
#pragma once

#include "runtime/engine/LocalCloud.h"
#include "runtime/engine/Scheduler.h"

namespace neb {

struct OutputTensor {
  std::string_view name;
  const TensorSpec *spec = nullptr;
  std::string bytes;

  /// For an F32 scalar.
  float scalar() const;
};

struct StageRun {
  Firing firing;
  int64_t step = 0;
  const MicroBatch *batch = nullptr; ///< Null for an update.
  CodecBits codecBits;

  std::vector<std::pair<CloudId, proto::Envelope>> messages;
  std::vector<OutputTensor> outputs;

  /// Fills `messages` and `outputs`.
  Status execute(const LocalCloud &cloud);
};

} // namespace neb
