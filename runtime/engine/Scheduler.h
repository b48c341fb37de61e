// Decides which stage runs next. It does no I/O and knows nothing of steps or models.
//
// A task is one run of a graph. All clouds number tasks alike, and each device admits them in that
// order, a few at a time. The oldest task that any cloud has yet to finish is thus admitted, and
// within credit, wherever it is unfinished, and no younger task can hold it up. Its graph is
// acyclic, so some stage of it can always run: there is no deadlock.
//
// The micro-batches of a round go to the replicas in turn, and each replica runs every update.
#pragma once

#include "runtime/engine/BlockPools.h"
#include "runtime/engine/Program.h"
#include "runtime/format/Wire.pb.h"
#include "support/FlowControl.h"

#include <deque>
#include <map>
#include <optional>
#include <ranges>
#include <set>
#include <vector>

namespace neb {

/// One run of one stage.
struct Firing {
  uint64_t task = 0;
  size_t position = 0; ///< Of the task, among those given to `Scheduler::open`.
  size_t replica = 0;
  const GraphPlan *graph = nullptr;
  const StagePlan *stage = nullptr;
  std::vector<DeviceAddress> blocks;

  /// The inputs and received values that are not on the device yet, since no stage has read them.
  std::vector<uint32_t> inputs;
  std::vector<std::pair<uint32_t, proto::Tensor>> received;

  DeviceAddress address(uint32_t value) const {
    return blocks[graph->values[value].block] + graph->values[value].offset;
  }
};

/// Whether nothing crosses for a transfer, which then counts as zeros.
inline bool isSilent(const proto::Transfer &transfer, const std::set<CloudId> &away) {
  return away.contains(transfer.peer()) ||
         (transfer.has_stands_in_for() && !away.contains(transfer.stands_in_for()));
}

class Scheduler {
public:
  /// Takes a device for each rank, in a list that outlives it.
  Scheduler(const Program &program, std::span<Device *const> devices, std::set<CloudId> away = {});

  /// Adds a task for each graph, once the earlier ones have ended. An update runs alone.
  Status open(std::vector<uint32_t> graphs);
  bool drained() const { return alive.empty(); }

  /// Keeps tensors until their task wants them. Fails on what no correct peer sends.
  Status deliver(CloudId peer, proto::Tensors message);

  /// Of the stages that the rank can run, takes the one of lowest priority number, and then of
  /// oldest task.
  Result<std::optional<Firing>> next(size_t rank, bool mayUpdate);
  Status finish(const Firing &firing);
  /// While this is set, no stage that yields runs.
  bool holdsBack = false;

  void receiveCredit(CloudId peer, uint64_t limit) { credit[peer] = limit; }
  /// A new limit for `senders()`, when it is worth a message.
  std::optional<uint64_t> grantCredit();
  const std::set<CloudId> &senders() const { return sendingPeers; }

  /// The clouds that owe the oldest task a tensor or credit.
  std::set<CloudId> awaited() const;

  /// A task of an update that takes tensors from other clouds.
  struct Exchange {
    uint32_t graph = 0;
    uint64_t task = 0;
    bool hasAllTensors = false;
  };
  /// The oldest task, if it is one.
  std::optional<Exchange> exchange() const;

  size_t poolBytes(size_t rank) const {
    return pools[program.layout.replicaOf(rank)].bytesOn(program.layout.deviceOf(rank));
  }

private:
  struct Arrival {
    CloudId peer = 0;
    proto::Tensor tensor;
  };

  struct Task {
    uint64_t number = 0;
    size_t replica = 0;
    const GraphPlan *graph = nullptr;
    size_t stagesLeft = 0;
    std::vector<int> waiting;                   ///< By stage: the prerequisites left, or `kFired`.
    std::vector<DeviceAddress> blocks;          ///< Null unless taken from the pool.
    std::vector<int> readersLeft;               ///< By block.
    std::map<uint32_t, proto::Tensor> received; ///< By value. Entries stay once their data is used.
  };
  static constexpr int kFired = -1;

  Status admit();
  void addTask(size_t replica, const GraphPlan &graph);
  /// The task of this number, or each replica's if it is an update.
  std::ranges::subrange<std::deque<Task>::iterator> tasksOf(uint64_t number);
  Status accept(uint64_t number, Arrival arrival);
  bool hasCredit(CloudId peer, uint64_t task) const;
  /// After its last stage there, it may still hold a result that another device has yet to copy.
  bool holdsBlockOn(const Task &task, size_t device) const;
  bool canFire(const Task &task, size_t stage) const;
  Result<Firing> fire(Task &task, size_t stage);
  void release(Task &task, size_t block);
  uint64_t oldest() const { return alive.empty() ? admitted : alive.front().number; }

  const Program &program;
  std::set<CloudId> away;
  std::vector<BlockPools> pools; ///< By replica.
  size_t inFlight;               ///< Over all ranks.
  size_t mostReceives = 0;
  std::set<CloudId> sendingPeers;

  std::vector<uint32_t> opened;
  size_t tasksInStep = 0; ///< In the last round that was one.
  uint64_t firstOpened = 0;
  uint64_t admitted = 0; ///< The number of the next task.
  std::deque<Task> alive;
  std::map<uint64_t, std::vector<Arrival>> early; ///< By task. Credit bounds it.

  std::map<CloudId, uint64_t> credit;
  Credit granted;
};

} // namespace neb
