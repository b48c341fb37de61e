// The ranks of a cloud that has several. Rank 0 runs the cloud's one engine, which drives every
// rank's device as if it were its own. So recovery, data, checkpoints and links exist once for each
// cloud, and no other cloud knows how many ranks this one has.
#pragma once

#include "runtime/device/Device.h"
#include "runtime/engine/Host.h"

#include <vector>

namespace neb {

enum class Collective { AllReduce, AllGather };

using Ranges = std::vector<DeviceRange>;

class Cluster {
public:
  virtual ~Cluster() = default;

  virtual Device &device(size_t rank) = 0;
  /// For that rank's stages, and the copies that it receives.
  virtual Executor &stageExecutor(size_t rank) = 0;
  /// For the collectives of that device's replicas.
  virtual Executor &collectiveExecutor(size_t device) = 0;

  /// Copies tensors from one rank straight to another.
  virtual Status copy(size_t source, const Ranges &from, size_t target, const Ranges &to) = 0;
  /// Has all replicas of `device` take part, each with its own addresses. As one caller starts them
  /// all, an attempt that is abandoned leaves no rank waiting.
  virtual Status collect(Collective collective, size_t device,
                         std::span<const Ranges> byReplica) = 0;

  virtual std::optional<int64_t> peakMemoryBytes(size_t rank) = 0;
};

} // namespace neb
