#include "runtime/engine/Dispatcher.h"

#include <algorithm>
#include <cassert>

namespace neb {

Dispatcher::Dispatcher(const LocalCloud &cloud, Host &host, Scheduler &scheduler, Report report)
    : cloud(cloud), host(host), scheduler(scheduler), report(std::move(report)),
      stages(cloud.layout.ranks()), collectives(cloud.layout.devices), computed(stages.size()),
      runsLeft(cloud.bundle.variables_size()) {}

bool Dispatcher::busy() const {
  return std::ranges::any_of(stages, &Jobs::busy) || std::ranges::any_of(collectives, &Jobs::busy);
}

bool Dispatcher::isShared(const proto::Graph &graph, const proto::Stage &stage,
                          uint32_t variable) const {
  if (cloud.bundle.variables(int(variable)).kind() == proto::Variable::ACCUMULATOR)
    return graph.kind() != proto::Graph::UPDATE;
  return stage.sliced() && !cloud.variables.isSharded(variable);
}

Status Dispatcher::open(int64_t roundStep, const Round &opened, std::vector<uint32_t> updates) {
  assert(!busy() && std::ranges::all_of(runsLeft, std::logical_not()) &&
         "the replicas have shared all of the last round");
  step = roundStep;
  round = &opened;
  computed.assign(stages.size(), Seconds());
  std::vector<uint32_t> graphs;
  graphs.reserve(round->batches.size() + updates.size());
  for (const MicroBatch &batch : round->batches)
    graphs.push_back(batch.graph);
  graphs.insert(graphs.end(), updates.begin(), updates.end());

  for (size_t task = 0; cloud.layout.replicas > 1 && task < graphs.size(); ++task) {
    const proto::Graph &graph = cloud.bundle.graphs(int(graphs[task]));
    for (const proto::Stage &stage : graph.stages())
      for (uint32_t variable : stage.variables())
        if (isShared(graph, stage, variable))
          runsLeft[variable] += stage.sliced() ? cloud.layout.replicas : 1;
  }
  return scheduler.open(std::move(graphs));
}

Status Dispatcher::fire(bool mayUpdate, std::span<Scheduler *const> delayed) {
  for (size_t rank = 0; rank < stages.size(); ++rank) {
    for (size_t index = 0; index <= delayed.size() && !stages[rank].busy(); ++index) {
      bool isDelayed = index < delayed.size();
      Scheduler &source = isDelayed ? *delayed[index] : scheduler;
      bool isSharing = collectives[cloud.layout.deviceOf(rank)].busy();
      NEB_ASSIGN(std::optional<Firing> firing,
                 source.next(rank, isDelayed || (mayUpdate && !isSharing)));
      if (firing)
        start(rank, source, std::move(*firing));
    }
  }
  return {};
}

void Dispatcher::start(size_t rank, Scheduler &source, Firing firing) {
  auto run = std::make_shared<StageRun>(StageRun{std::move(firing), step});
  if (run->firing.graph->graph->kind() != proto::Graph::UPDATE) {
    run->batch = &round->batches[run->firing.position];
    run->codecBits = round->codecBits;
  }
  stages[rank].submit(
      cloud.cluster ? cloud.cluster->stageExecutor(rank) : host.compute,
      [this, run] { return run->execute(cloud); },
      [this, run, rank, &source, since = host.clock.now()](const Status &status) {
        computed[rank] += host.clock.now() - since;
        if (!abandoned)
          report(
              status.and_then([&] { return finish(source, *run); }).map([&] { return run.get(); }));
      });
}

Status Dispatcher::finish(Scheduler &source, StageRun &run) {
  const Firing &firing = run.firing;
  const proto::Stage *stage = firing.stage->stage;
  if (stage && cloud.layout.replicas > 1) {
    std::vector<uint32_t> complete;
    for (uint32_t variable : stage->variables())
      if (isShared(*firing.graph->graph, *stage, variable) && --runsLeft[variable] == 0)
        complete.push_back(variable);
    if (!complete.empty())
      share(firing, complete);
  }
  return source.finish(firing);
}

void Dispatcher::share(const Firing &firing, const std::vector<uint32_t> &variables) {
  std::vector<Ranges> byReplica(cloud.layout.replicas);
  for (size_t replica = 0; replica < byReplica.size(); ++replica)
    for (uint32_t variable : variables)
      byReplica[replica].push_back(cloud.variables.range(variable, replica));

  const proto::Stage &stage = *firing.stage->stage;
  auto work = [this, &stage, byReplica = std::move(byReplica), step = step] {
    Trace::Time start = Trace::Time::clock::now();
    Status status = cloud.cluster->collect(
        stage.sliced() ? Collective::AllGather : Collective::AllReduce, stage.device(), byReplica);
    if (cloud.trace)
      cloud.trace->record(
          {fmt::format("replicas of device {}", stage.device()), "transfer",
           fmt::format("{} after {}", stage.sliced() ? "gather" : "reduce", stage.name()), start,
           Trace::Time::clock::now()},
          {{"step", step}});
    return status;
  };
  collectives[stage.device()].submit(cloud.cluster->collectiveExecutor(stage.device()),
                                     std::move(work), [this](Status status) {
                                       if (!status && !abandoned)
                                         report(tl::unexpected(std::move(status.error())));
                                     });
}

} // namespace neb
