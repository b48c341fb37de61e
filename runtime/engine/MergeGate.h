// Where sites may leave, none merges an exchange until all have said that they could.
//
// That word goes round as a notice, so all sites that are left have heard the same from one that is
// lost. They then all come to a halt after the same step, and can save it and go on from there.
#pragma once

#include "runtime/engine/Broadcaster.h"
#include "runtime/engine/Scheduler.h"

namespace neb {

class MergeGate {
public:
  MergeGate(const LocalCloud &cloud, Broadcaster &notices) : cloud(cloud), notices(notices) {}

  void note(CloudId origin, const proto::Ready &ready) {
    tasksReady[{ready.graph(), origin}] = ready.task() + 1;
  }

  /// Gives this site's word once the scheduler's exchange has all its tensors. Returns the sites
  /// whose word is missing.
  std::set<CloudId> poll(const Scheduler &scheduler) {
    std::optional<Scheduler::Exchange> exchange = scheduler.exchange();
    if (!cloud.sitesMayLeave() || !exchange)
      return {};
    auto isReady = [&](CloudId site) {
      return tasksReady[{exchange->graph, site}] > exchange->task;
    };
    if (exchange->hasAllTensors && !isReady(cloud.id())) {
      proto::Notice notice;
      notice.mutable_ready()->set_graph(exchange->graph);
      notice.mutable_ready()->set_task(exchange->task);
      note(cloud.id(), notice.ready());
      notices.post(std::move(notice));
    }
    std::set<CloudId> missing = scheduler.awaited();
    for (CloudId site : cloud.peers)
      if (notices.reaches(site) && !isReady(site))
        missing.insert(site);
    return missing;
  }

private:
  const LocalCloud &cloud;
  Broadcaster &notices;
  std::map<std::pair<uint32_t, CloudId>, uint64_t> tasksReady; ///< By graph and site.
};

} // namespace neb
