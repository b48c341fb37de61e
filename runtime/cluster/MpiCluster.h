// Rank 0's hold on all ranks.
#pragma once

#include "runtime/cluster/Rank.h"
#include "runtime/host/EventLoop.h"

#include <deque>

namespace neb {

class MpiCluster final : public Cluster {
public:
  /// Its executors report to `loop`.
  MpiCluster(Mpi &mpi, Rank &self, const Layout &layout, EventLoop &loop);
  /// Tells the other ranks to leave.
  ~MpiCluster() override;

  Device &device(size_t rank) override;
  Executor &stageExecutor(size_t rank) override { return stageWorkers[rank]; }
  Executor &collectiveExecutor(size_t device) override { return collectiveWorkers[device]; }

  Status copy(size_t source, const Ranges &from, size_t target, const Ranges &to) override;
  Status collect(Collective collective, size_t device, std::span<const Ranges> byReplica) override;
  std::optional<int64_t> peakMemoryBytes(size_t rank) override;

private:
  class RemoteDevice;
  class RemoteAllocation;
  struct Call {
    size_t rank = 0;
    Lane lane = Lane::Memory;
    Command command;
  };

  /// Has several ranks execute commands at once, and calls `meanwhile`. Gives the last reply, or a
  /// failure.
  Reply perform(const std::vector<Call> &calls, const std::function<void()> &meanwhile = {});

  Mpi &mpi;
  Rank &self;
  Layout layout;
  /// By rank. Each other lane has one executor to itself, and needs none.
  std::vector<std::mutex> memoryLanes;
  std::vector<std::unique_ptr<Device>> remoteDevices;
  std::deque<Worker> stageWorkers, collectiveWorkers;
};

} // namespace neb
