#include "runtime/engine/Scheduler.h"

#include <algorithm>
#include <cassert>

namespace neb {
namespace {

bool isUpdate(const GraphPlan &plan) { return plan.graph->kind() == proto::Graph::UPDATE; }

std::optional<size_t> streamCapacityOf(const Program &program) {
  std::set<CloudId> sending, answered;
  size_t mostBytes = 1;
  for (const GraphPlan &plan : program.graphs) {
    size_t bytes = 0;
    for (const proto::Transfer &receive : plan.graph->receives()) {
      sending.insert(receive.peer());
      bytes += plan.values[receive.value()].spec.bytes();
    }
    mostBytes = std::max(mostBytes, bytes);
    for (const proto::Transfer &send : plan.graph->sends())
      answered.insert(send.peer());
  }
  if (std::ranges::includes(answered, sending))
    return std::nullopt;
  return kStreamBytes / mostBytes;
}

} // namespace

Scheduler::Scheduler(const Program &program, std::span<Device *const> devices,
                     std::set<CloudId> away)
    : program(program), away(std::move(away)),
      inFlight(program.layout.replicas * program.inFlightInCloud()),
      granted(inFlight, streamCapacityOf(program)) {
  for (size_t rank = 0; rank < devices.size(); rank += program.layout.devices)
    pools.emplace_back(devices.subspan(rank, program.layout.devices), program);
  for (const GraphPlan &plan : program.graphs) {
    mostReceives = std::max(mostReceives, plan.receivedValues.size());
    for (const proto::Transfer &receive : plan.graph->receives())
      sendingPeers.insert(receive.peer());
  }
}

Status Scheduler::open(std::vector<uint32_t> graphs) {
  assert(drained() && admitted == firstOpened + opened.size() && "rounds do not overlap");
  opened = std::move(graphs);
  firstOpened = admitted;
  if (!opened.empty() && isUpdate(program.graphs[opened.back()]))
    tasksInStep = opened.size();
  return admit();
}

Status Scheduler::admit() {
  while (true) {
    while (!alive.empty() && alive.front().stagesLeft == 0)
      alive.pop_front();
    size_t position = admitted - firstOpened;
    if (position == opened.size() || alive.size() >= inFlight)
      return {};
    const GraphPlan &graph = program.graphs[opened[position]];
    if (isUpdate(graph) && !alive.empty())
      return {};

    for (size_t replica = 0; replica < pools.size(); ++replica)
      if (isUpdate(graph) || replica == position % pools.size())
        addTask(replica, graph);
    for (const proto::Transfer &receive : graph.graph->receives())
      if (isSilent(receive, away))
        early[admitted].emplace_back(Arrival{receive.peer()}).tensor.set_transfer(receive.id());
    if (auto arrivals = early.extract(admitted++))
      for (Arrival &arrival : arrivals.mapped())
        NEB_TRY(accept(arrivals.key(), std::move(arrival)));
  }
}

void Scheduler::addTask(size_t replica, const GraphPlan &graph) {
  Task &task = alive.emplace_back(Task{admitted, replica, &graph, graph.stages.size()});
  for (const StagePlan &stage : graph.stages)
    task.waiting.push_back(stage.prerequisites);
  for (const BlockPlan &block : graph.blocks)
    task.readersLeft.push_back(block.readers);
  task.blocks.resize(graph.blocks.size());
}

std::ranges::subrange<std::deque<Scheduler::Task>::iterator> Scheduler::tasksOf(uint64_t number) {
  return std::ranges::equal_range(alive, number, {}, &Task::number);
}

Status Scheduler::deliver(CloudId peer, proto::Tensors message) {
  uint64_t number = message.task();
  if (number < oldest() || number >= granted.limit())
    return systemFailure("tensors came for task {}, outside the credit for {} to {}", number,
                         oldest(), granted.limit());
  for (proto::Tensor &tensor : *message.mutable_tensors()) {
    Arrival arrival{peer, std::move(tensor)};
    if (number < admitted)
      NEB_TRY(accept(number, std::move(arrival)));
    else if (early[number].size() < mostReceives)
      early[number].push_back(std::move(arrival));
    else
      return systemFailure("more tensors came for task {} than any graph receives", number);
  }
  return {};
}

Status Scheduler::accept(uint64_t number, Arrival arrival) {
  auto [first, end] = tasksOf(number);
  assert(first != end && "tasks stay alive until all older ones have ended");
  const GraphPlan &graph = *first->graph;
  auto entry = graph.receivedValues.find(arrival.tensor.transfer());
  if (entry == graph.receivedValues.end() || first->received.contains(entry->second) ||
      graph.values[entry->second].receive->peer() != arrival.peer)
    return systemFailure("transfer {} came twice, or is not one that its sender makes",
                         arrival.tensor.transfer());
  const proto::Tensor &kept = first->received[entry->second] = std::move(arrival.tensor);
  for (auto task = first; task != end; ++task) {
    task->received.try_emplace(entry->second, kept);
    for (size_t reader : graph.values[entry->second].readers)
      --task->waiting[reader];
  }
  return {};
}

bool Scheduler::hasCredit(CloudId peer, uint64_t task) const {
  auto limit = credit.find(peer);
  return away.contains(peer) || (limit != credit.end() && task < limit->second);
}

bool Scheduler::canFire(const Task &task, size_t stage) const {
  return task.waiting[stage] == 0 &&
         std::ranges::all_of(task.graph->stages[stage].sends,
                             [&](const auto &send) { return hasCredit(send.first, task.number); });
}

bool Scheduler::holdsBlockOn(const Task &task, size_t device) const {
  for (size_t block = 0; block < task.blocks.size(); ++block)
    if (task.blocks[block] && program.pools[task.graph->blocks[block].pool].device == device)
      return true;
  return false;
}

Result<std::optional<Firing>> Scheduler::next(size_t rank, bool mayUpdate) {
  if (alive.empty() || (!mayUpdate && isUpdate(*alive.front().graph)))
    return std::nullopt;

  struct Candidate {
    int priority;
    Task *task;
    size_t stage;
  };
  std::optional<Candidate> best;
  bool isOutranked = false;
  size_t device = program.layout.deviceOf(rank), room = program.inFlight[device];
  // Only the oldest unfired stage of each name may run, so gradients add up in one order.
  std::vector<const Task *> oldestWith(program.stageNames);
  for (auto task = alive.begin(); task != alive.end() && room > 0; ++task) {
    if (task->replica != program.layout.replicaOf(rank))
      continue;
    bool isAliveHere = false;
    for (size_t index = 0; index < task->waiting.size(); ++index) {
      const StagePlan &stage = task->graph->stages[index];
      if (task->waiting[index] == kFired || stage.device != device)
        continue;
      isAliveHere = true;
      if (oldestWith[stage.nameId])
        continue;
      oldestWith[stage.nameId] = &*task;
      if (std::ranges::any_of(program.conflicts[stage.nameId], [&](size_t name) {
            return oldestWith[name] && oldestWith[name] != &*task;
          }))
        continue;
      isOutranked |= !stage.yields();
      if (canFire(*task, index) && (!best || stage.priority < best->priority))
        best = {stage.priority, &*task, index};
    }
    room -= isAliveHere || holdsBlockOn(*task, device);
  }
  if (!best || ((isOutranked || holdsBack) && best->task->graph->stages[best->stage].yields()))
    return std::nullopt;
  return fire(*best->task, best->stage);
}

Result<Firing> Scheduler::fire(Task &task, size_t stage) {
  const GraphPlan &graph = *task.graph;
  Firing firing{task.number, task.number - firstOpened, task.replica, &graph, &graph.stages[stage]};
  assert(canFire(task, stage));
  assert((!isUpdate(graph) || alive.front().number == alive.back().number) && "updates run alone");
  task.waiting[stage] = kFired;
  for (size_t block : firing.stage->writtenBlocks) {
    assert(!task.blocks[block] && "a block has one writer");
    NEB_ASSIGN(task.blocks[block], pools[task.replica].take(graph.blocks[block].pool));
  }
  for (size_t block : firing.stage->readBlocks) {
    if (task.blocks[block])
      continue;
    NEB_ASSIGN(task.blocks[block], pools[task.replica].take(graph.blocks[block].pool));
    for (uint32_t value : graph.blocks[block].values) {
      assert((graph.values[value].input || task.received.contains(value)) &&
             "a result keeps its block until its last reader has run");
      if (graph.values[value].input)
        firing.inputs.push_back(value);
      else
        firing.received.emplace_back(value, std::move(task.received[value]));
    }
  }
  firing.blocks = task.blocks;
  return firing;
}

void Scheduler::release(Task &task, size_t block) {
  if (task.readersLeft[block] == 0)
    pools[task.replica].giveBack(task.graph->blocks[block].pool,
                                 std::exchange(task.blocks[block], nullptr));
}

Status Scheduler::finish(const Firing &firing) {
  Task &task = *std::ranges::find(tasksOf(firing.task), firing.replica, &Task::replica);
  for (size_t block : firing.stage->writtenBlocks)
    release(task, block);
  for (size_t block : firing.stage->readBlocks) {
    --task.readersLeft[block];
    release(task, block);
  }
  for (size_t successor : firing.stage->successors) {
    assert(task.waiting[successor] > 0);
    --task.waiting[successor];
  }
  --task.stagesLeft;
  assert((task.stagesLeft > 0 || std::ranges::all_of(task.blocks, std::logical_not())) &&
         "a task ends with all its blocks given back");
  return admit();
}

std::optional<uint64_t> Scheduler::grantCredit() {
  return granted.extend(oldest(), tasksInStep) ? std::optional(granted.limit()) : std::nullopt;
}

std::optional<Scheduler::Exchange> Scheduler::exchange() const {
  if (alive.empty())
    return std::nullopt;
  const Task &task = alive.front();
  size_t expected = task.graph->receivedValues.size();
  if (!isUpdate(*task.graph) || expected == 0)
    return std::nullopt;
  return Exchange{task.graph->index, task.number, task.received.size() == expected};
}

std::set<CloudId> Scheduler::awaited() const {
  std::set<CloudId> peers;
  if (alive.empty())
    return peers;
  const Task &task = alive.front();
  for (const proto::Transfer &receive : task.graph->graph->receives())
    if (!task.received.contains(receive.value()))
      peers.insert(receive.peer());
  for (const proto::Transfer &send : task.graph->graph->sends())
    if (!hasCredit(send.peer(), task.number))
      peers.insert(send.peer());
  return peers;
}

} // namespace neb
