#include "runtime/engine/DelayedUpdates.h"

#include <algorithm>

namespace neb {

DelayedUpdates::DelayedUpdates(const LocalCloud &cloud, int64_t step) : cloud(cloud) {
  for (const GraphPlan &plan : cloud.program.graphs) {
    const proto::Graph &graph = *plan.graph;
    if (graph.delay() == 0)
      continue;
    Update &update =
        updates
            .emplace(plan.index, Update{Scheduler(cloud.program, cloud.devices, cloud.away), step})
            .first->second;
    // No cloud can be more than one run ahead, so none needs credit.
    update.scheduler.grantCredit();
    for (CloudId peer : cloud.peers)
      update.scheduler.receiveCredit(peer, UINT64_MAX);
    for (int64_t start = std::max<int64_t>(1, step - graph.delay() + 1); start <= step; ++start)
      if (isUpdateDue(graph, start, cloud.settings.steps) && endOf(plan.index, start) > step)
        std::tie(update.startStep, update.isPending) = std::pair(start, true);
  }
}

/// The last step syncs all weights, so whatever is under way ends before it.
int64_t DelayedUpdates::endOf(uint32_t graph, int64_t startStep) const {
  int64_t end = startStep + cloud.bundle.graphs(int(graph)).delay();
  return std::max(startStep, std::min(end, cloud.settings.steps - 1));
}

Result<bool> DelayedUpdates::reach(int64_t step) {
  bool haveEnded = true;
  for (auto &[graph, update] : updates) {
    Scheduler &scheduler = update.scheduler;
    if (update.startStep < step && !update.isPending &&
        isUpdateDue(cloud.bundle.graphs(int(graph)), step, cloud.settings.steps) &&
        scheduler.drained())
      std::tie(update.startStep, update.isPending) = std::pair(step, true);
    if (std::exchange(update.isPending, false)) {
      scheduler.grantCredit();
      NEB_TRY(scheduler.open({graph}));
    }
    scheduler.holdsBack = step < endOf(graph, update.startStep);
    haveEnded &= scheduler.holdsBack || scheduler.drained();
  }
  return haveEnded;
}

Status DelayedUpdates::deliver(CloudId peer, proto::Tensors message) {
  auto found = updates.find(message.delayed_graph());
  if (found == updates.end())
    return systemFailure("tensors came for graph {}, which has no delay", message.delayed_graph());
  return found->second.scheduler.deliver(peer, std::move(message));
}

std::vector<Scheduler *> DelayedUpdates::running() {
  std::vector<Scheduler *> schedulers;
  for (auto &[graph, update] : updates)
    if (!update.scheduler.drained())
      schedulers.push_back(&update.scheduler);
  return schedulers;
}

std::set<CloudId> DelayedUpdates::poll(MergeGate &gate, int64_t step) const {
  std::set<CloudId> sites;
  for (const auto &[graph, update] : updates)
    if (std::set missing = gate.poll(update.scheduler); endOf(graph, update.startStep) <= step)
      sites.merge(missing);
  return sites;
}

std::set<CloudId> DelayedUpdates::awaited() const {
  std::set<CloudId> clouds;
  for (const auto &[graph, update] : updates)
    if (!update.scheduler.holdsBack)
      clouds.merge(update.scheduler.awaited());
  return clouds;
}

size_t DelayedUpdates::poolBytes(size_t rank) const {
  size_t bytes = 0;
  for (const auto &[graph, update] : updates)
    bytes += update.scheduler.poolBytes(rank);
  return bytes;
}

} // namespace neb
