#include "runtime/engine/Scheduler.h"

#include <algorithm>

namespace neb {

Scheduler::Scheduler(const Program &program, Device &device, size_t inFlight)
    : program(program), pools(device, program.poolBytes), inFlight(inFlight) {
  for (const GraphPlan &plan : program.graphs) {
    mostReceives = std::max(mostReceives, plan.receivedValues.size());
    for (const proto::Transfer &receive : plan.graph->receives())
      sendingPeers.insert(receive.peer());
  }
}

Status Scheduler::open(std::vector<uint32_t> graphs) {
  opened = std::move(graphs);
  firstOpened = oldest;
  return admit();
}

Status Scheduler::admit() {
  while (true) {
    for (; !alive.empty() && alive.front().stagesLeft == 0; ++oldest)
      alive.pop_front();
    uint64_t number = oldest + alive.size();
    if (number == firstOpened + opened.size() || alive.size() == inFlight)
      return {};
    const GraphPlan *graph = &program.graphs[opened[number - firstOpened]];
    if (isUpdate(graph) && !alive.empty())
      return {};

    Task &task = alive.emplace_back(Task{graph, graph->stages.size()});
    for (const StagePlan &stage : graph->stages)
      task.waiting.push_back(stage.prerequisites);
    for (const BlockPlan &block : graph->blocks)
      task.readersLeft.push_back(block.readers);
    task.blocks.resize(graph->blocks.size());
    if (auto arrivals = early.extract(number))
      for (Arrival &arrival : arrivals.mapped())
        NEB_TRY(accept(task, std::move(arrival)));
  }
}

Status Scheduler::deliver(CloudId peer, proto::Tensors message) {
  uint64_t number = message.task();
  if (number < oldest || number >= granted)
    return systemFailure("tensors came for task {}, outside the credit for {} to {}", number,
                         oldest, granted);
  for (proto::Tensor &tensor : *message.mutable_tensors()) {
    Arrival arrival{peer, std::move(tensor)};
    if (number - oldest < alive.size())
      NEB_TRY(accept(alive[number - oldest], std::move(arrival)));
    else if (early[number].size() < mostReceives)
      early[number].push_back(std::move(arrival));
    else
      return systemFailure("more tensors came for task {} than any graph receives", number);
  }
  return {};
}

Status Scheduler::accept(Task &task, Arrival arrival) {
  auto entry = task.graph->receivedValues.find(arrival.tensor.transfer());
  if (entry == task.graph->receivedValues.end() || task.received.contains(entry->second) ||
      task.graph->values[entry->second].receive->peer() != arrival.peer)
    return systemFailure("transfer {} came twice, or is not one that its sender makes",
                         arrival.tensor.transfer());
  task.received[entry->second] = std::move(arrival.tensor);
  for (size_t reader : task.graph->values[entry->second].readers)
    --task.waiting[reader];
  return {};
}

bool Scheduler::hasCredit(CloudId peer, uint64_t task) const {
  auto limit = credit.find(peer);
  return limit != credit.end() && task < limit->second;
}

bool Scheduler::canFire(size_t age, size_t stage) const {
  const Task &task = alive[age];
  return task.waiting[stage] == 0 &&
         std::ranges::all_of(task.graph->stages[stage].sends,
                             [&](const auto &send) { return hasCredit(send.first, oldest + age); });
}

Result<std::optional<Firing>> Scheduler::next(bool mayUpdate) {
  if (alive.empty() || (!mayUpdate && isUpdate(alive.front().graph)))
    return std::nullopt;

  struct Candidate {
    int priority;
    size_t age, stage;
  };
  std::optional<Candidate> best;
  bool isOutranked = false;
  // Only the oldest unfired stage of each name may run, so gradients add up in one order.
  std::vector<bool> nameTaken(program.stageNames);
  for (size_t age = 0; age < alive.size(); ++age) {
    for (size_t index = 0; index < alive[age].waiting.size(); ++index) {
      const StagePlan &stage = alive[age].graph->stages[index];
      if (alive[age].waiting[index] == kFired || nameTaken[stage.nameId])
        continue;
      nameTaken[stage.nameId] = true;
      isOutranked |= !stage.yields();
      if (canFire(age, index) && (!best || stage.priority < best->priority))
        best = {stage.priority, age, index};
    }
  }
  if (!best || (isOutranked && alive[best->age].graph->stages[best->stage].yields()))
    return std::nullopt;
  return fire(best->age, best->stage);
}

Result<Firing> Scheduler::fire(size_t age, size_t stage) {
  Task &task = alive[age];
  const GraphPlan &graph = *task.graph;
  Firing firing{oldest + age, oldest + age - firstOpened, &graph, &graph.stages[stage]};
  task.waiting[stage] = kFired;
  for (size_t block : firing.stage->writtenBlocks) {
    NEB_ASSIGN(task.blocks[block], pools.take(graph.blocks[block].pool));
  }
  for (size_t block : firing.stage->readBlocks) {
    if (task.blocks[block])
      continue;
    NEB_ASSIGN(task.blocks[block], pools.take(graph.blocks[block].pool));
    for (uint32_t value : graph.blocks[block].values) {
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
    pools.giveBack(task.graph->blocks[block].pool, std::exchange(task.blocks[block], nullptr));
}

Status Scheduler::finish(const Firing &firing) {
  Task &task = alive[firing.task - oldest];
  for (size_t block : firing.stage->writtenBlocks)
    release(task, block);
  for (size_t block : firing.stage->readBlocks) {
    --task.readersLeft[block];
    release(task, block);
  }
  for (size_t successor : firing.stage->successors)
    --task.waiting[successor];
  --task.stagesLeft;
  return admit();
}

std::optional<uint64_t> Scheduler::grantCredit() {
  // Senders always know of at least this much room, so credit's own journey delays nothing. What
  // waits for admission is small beside a task's saved activations.
  uint64_t room = std::max<uint64_t>(2 * inFlight, 16);
  if (granted >= oldest + room)
    return std::nullopt;
  return granted = oldest + 2 * room;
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
    if (!hasCredit(send.peer(), oldest))
      peers.insert(send.peer());
  return peers;
}

} // namespace neb
