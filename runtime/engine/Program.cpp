#include "runtime/engine/Program.h"

#include "runtime/checkpoint/Variables.h"

#include <algorithm>
#include <numeric>
#include <optional>

namespace neb {
namespace {

void addOnce(std::vector<size_t> &list, size_t item) {
  if (std::ranges::find(list, item) == list.end())
    list.push_back(item);
}

/// What the graphs of one bundle share.
struct Catalog {
  /// The device, the writer and the readers.
  using PoolKey = std::tuple<size_t, std::optional<size_t>, std::vector<size_t>>;
  std::map<std::tuple<int, const proto::Graph *, std::optional<std::string>>, size_t> names;
  std::map<PoolKey, size_t> poolIds;
  std::vector<PoolPlan> pools;
};

class GraphPlanner {
public:
  GraphPlanner(const proto::Graph &graph, Catalog &catalog)
      : graph(graph), catalog(catalog), writers(graph.values_size()) {}

  GraphPlan run() && {
    plan.graph = &graph;
    for (const proto::TensorType &type : graph.values())
      plan.values.push_back({toSpec(type)});
    for (const proto::Input &input : graph.inputs())
      plan.values[input.value()].input = &input;
    for (const proto::Transfer &receive : graph.receives()) {
      plan.values[receive.value()].receive = &receive;
      plan.receivedValues[receive.id()] = receive.value();
    }
    for (const proto::Stage &stage : graph.stages())
      addStage(stage);
    for (const proto::Transfer &send : graph.sends())
      plan.stages[*writers[send.value()]].sends[send.peer()].push_back(&send);
    addOutputs();
    addBlocks();
    return std::move(plan);
  }

private:
  size_t nameId(std::optional<std::string> name) {
    // A graph with a delay runs beside others, and so shares no memory with them.
    const proto::Graph *owner = graph.delay() > 0 ? &graph : nullptr;
    return catalog.names.try_emplace({graph.kind(), owner, std::move(name)}, catalog.names.size())
        .first->second;
  }

  /// Makes the newest stage wait for `value`.
  void read(uint32_t value) {
    size_t reader = plan.stages.size() - 1;
    auto addReader = [&](std::vector<size_t> &readers) {
      bool isNew = readers.empty() || readers.back() != reader;
      if (isNew)
        readers.push_back(reader);
      return isNew;
    };
    if (!addReader(plan.values[value].readers))
      return;
    if (plan.values[value].receive ||
        (writers[value] && addReader(plan.stages[*writers[value]].successors)))
      ++plan.stages[reader].prerequisites;
  }

  void addStage(const proto::Stage &stage) {
    plan.stages.push_back({&stage, nameId(stage.name()), stage.priority(), stage.device()});
    for (uint32_t operand : stage.operands())
      read(operand);
    for (uint32_t result : stage.results())
      writers[result] = plan.stages.size() - 1;
  }

  void addOutputs() {
    plan.stages.push_back({nullptr, nameId(std::nullopt), INT32_MIN});
    for (const proto::Output &output : graph.outputs()) {
      // A received value lies on the device of the stages that read it.
      std::optional<size_t> writer = writers[output.value()];
      const std::vector<size_t> &readers = plan.values[output.value()].readers;
      if (!writer && readers.empty())
        read(output.value());
      plan.stages[writer ? *writer : readers.front()].outputs.push_back(&output);
    }
    // A task ends with its last stage, so even a transfer that nothing takes needs a reader.
    for (const proto::Transfer &receive : graph.receives())
      if (plan.values[receive.value()].readers.empty())
        read(receive.value());
    if (plan.stages.back().prerequisites == 0)
      plan.stages.pop_back();
  }

  size_t poolOf(uint32_t value) {
    Catalog::PoolKey key;
    auto &[device, writer, readers] = key;
    for (size_t reader : plan.values[value].readers) {
      readers.push_back(plan.stages[reader].nameId);
      device = plan.stages[reader].device;
    }
    if (writers[value]) {
      writer = plan.stages[*writers[value]].nameId;
      device = plan.stages[*writers[value]].device;
    }
    auto [entry, isNew] = catalog.poolIds.try_emplace(key, catalog.pools.size());
    if (isNew)
      catalog.pools.push_back({device, kTensorAlignment});
    return entry->second;
  }

  PoolPlan::Lifetime lifetimeOf(uint32_t value) const {
    using enum PoolPlan::Lifetime;
    size_t users = plan.values[value].readers.size() + writers[value].has_value();
    if (users <= 1 || graph.kind() == proto::Graph::UPDATE)
      return users == 0 ? Never : Alone;
    return InWindow;
  }

  void addBlocks() {
    std::map<size_t, size_t> blockOfPool, usedBytes;
    for (uint32_t index = 0; index < plan.values.size(); ++index) {
      ValuePlan &value = plan.values[index];
      size_t pool = poolOf(index);
      auto [entry, isNew] = blockOfPool.try_emplace(pool, plan.blocks.size());
      if (isNew)
        plan.blocks.push_back({pool, int(value.readers.size())});
      value.block = entry->second;
      value.offset = usedBytes[pool];
      usedBytes[pool] += alignTensor(value.spec.bytes());
      PoolPlan &shared = catalog.pools[pool];
      shared.bytes = std::max(shared.bytes, usedBytes[pool]);
      shared.lifetime = std::max(shared.lifetime, lifetimeOf(index));

      plan.blocks[value.block].values.push_back(index);
      if (writers[index])
        addOnce(plan.stages[*writers[index]].writtenBlocks, value.block);
      for (size_t reader : value.readers)
        addOnce(plan.stages[reader].readBlocks, value.block);
    }
  }

  const proto::Graph &graph;
  Catalog &catalog;
  GraphPlan plan;
  std::vector<std::optional<size_t>> writers; ///< For each value, the stage whose result it is.
};

std::vector<std::set<size_t>> findConflicts(const proto::Bundle &bundle, const Program &program) {
  // By accumulator: the data sets and names of the stages that add to it.
  std::map<uint32_t, std::set<std::pair<uint32_t, size_t>>> adders;
  for (const GraphPlan &plan : program.graphs)
    for (const StagePlan &stage : plan.stages)
      if (plan.graph->kind() == proto::Graph::TRAIN && stage.stage)
        for (uint32_t variable : stage.stage->variables())
          if (bundle.variables(int(variable)).kind() == proto::Variable::ACCUMULATOR)
            adders[variable].emplace(plan.graph->data(), stage.nameId);

  std::vector<std::set<size_t>> conflicts(program.stageNames);
  for (const auto &[variable, stages] : adders)
    for (auto [data, name] : stages)
      for (auto [otherData, otherName] : stages)
        if (otherData != data)
          conflicts[name].insert(otherName);
  return conflicts;
}

} // namespace

Program::Program(const proto::Bundle &bundle)
    : layout(bundle),
      inFlight(bundle.in_flight_by_device().begin(), bundle.in_flight_by_device().end()) {
  if (inFlight.empty())
    inFlight.push_back(bundle.in_flight());
  Catalog catalog;
  for (const proto::Graph &graph : bundle.graphs())
    graphs.push_back(GraphPlanner(graph, catalog).run());
  for (uint32_t index = 0; GraphPlan &graph : graphs)
    graph.index = index++;
  stageNames = catalog.names.size();
  conflicts = findConflicts(bundle, *this);
  pools = std::move(catalog.pools);
}

size_t Program::inFlightInCloud() const { return std::reduce(inFlight.begin(), inFlight.end()); }

size_t Program::mostBlocks(const PoolPlan &pool) const {
  using enum PoolPlan::Lifetime;
  if (pool.lifetime <= Alone)
    return pool.lifetime == Alone ? 1 : 0;
  return inFlight[pool.device];
}

} // namespace neb
