#include "runtime/engine/Regrouping.h"

namespace neb {

Regrouping::Regrouping(LocalCloud &cloud, const Start &start)
    : cloud(cloud), sites(cloud.bundle, start.sites),
      change{start.progress.step, start.away, start.donors,
             std::max(start.promisedTerm, sites.term()) + 1},
      isNew(start.blank.contains(cloud.id())) {
  // A promise with no line may belong to one that a site which is now away has written.
  isOpen = cloud.sitesMayLeave() && (sites.isNews(change) || start.promisedTerm > 0);
  if (!isOpen)
    return;
  sites.note(change);
  for (CloudId site = 0; site < cloud.cloudCount(); ++site)
    if (!start.away.contains(site))
      unheard.insert(site);
}

std::vector<CloudId> Regrouping::borrowers() const {
  std::vector<CloudId> found;
  for (auto [site, donor] : change.donors)
    if (donor == cloud.id())
      found.push_back(site);
  return found;
}

Status Regrouping::promise() const {
  if (!isOpen)
    return {};
  bool copies = change.donors.contains(cloud.id());
  NEB_TRY(cloud.run.setPromise({change.term, copies, isNew}));
  return copies ? cloud.run.rewind(sites.lastStepOf(cloud.id()), /*repeatEvaluation=*/false)
                : Status();
}

void Regrouping::announce(Broadcaster &notices) const {
  if (!isOpen)
    return;
  proto::Notice notice;
  notice.set_promised(true);
  notices.post(std::move(notice));
}

} // namespace neb
