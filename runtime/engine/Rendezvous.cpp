#include "runtime/engine/Rendezvous.h"

#include "runtime/checkpoint/CommonStep.h"

#include <algorithm>
#include <cassert>

namespace neb {

std::set<CloudId> missedBy(const proto::Member &member) {
  return {member.missed().begin(), member.missed().end()};
}

void Rendezvous::begin(uint64_t attempt) {
  current.Clear();
  current.set_attempt(attempt);
}

bool Rendezvous::merge(const proto::Membership &other) {
  if (other.attempt() < current.attempt())
    return false;
  bool changed = other.attempt() > current.attempt();
  if (changed)
    begin(other.attempt());
  for (const auto &[cloud, member] : other.clouds()) {
    auto known = current.clouds().find(cloud);
    bool isKnown = known != current.clouds().end();
    // An entry for this cloud that it has not made is that of an earlier process.
    if (isKnown ? known->second.process() != member.process() : cloud == self) {
      beginNextAttempt();
      return true;
    }
    if (!isKnown && cloud < cloudCount) {
      (*current.mutable_clouds())[cloud] = member;
      changed = true;
    }
  }
  return changed;
}

void Rendezvous::markAway(CloudId cloud) {
  if (!current.clouds().contains(cloud))
    (*current.mutable_clouds())[cloud].set_is_away(true);
}

bool Rendezvous::isAway(CloudId cloud) const {
  return missed().contains(cloud) ||
         (current.clouds().contains(cloud) && current.clouds().at(cloud).is_away());
}

std::set<CloudId> Rendezvous::missed() const {
  return hasJoined() ? missedBy(current.clouds().at(self)) : std::set<CloudId>();
}

std::set<CloudId> Rendezvous::absent() const {
  std::set<CloudId> clouds, left = missed();
  for (CloudId cloud = 0; cloud < cloudCount; ++cloud)
    if (!left.contains(cloud) &&
        (!current.clouds().contains(cloud) || missedBy(current.clouds().at(cloud)) != left))
      clouds.insert(cloud);
  return clouds;
}

std::set<CloudId> Rendezvous::blank() const {
  std::set<CloudId> sites;
  for (const auto &[site, member] : current.clouds())
    if (member.is_new())
      sites.insert(site);
  return sites;
}

std::set<CloudId> Rendezvous::findSitesBehind(std::string &log) const {
  std::tuple<int64_t, std::string> newest;
  int64_t furthest = 0;
  for (const auto &[site, member] : current.clouds()) {
    if (!member.has_sites() || isAway(site))
      continue;
    newest = std::max(newest, {member.term(), member.sites()});
    furthest = std::max(furthest, member.common_step());
  }
  log = std::get<std::string>(newest);
  std::set<CloudId> behind;
  for (const auto &[site, member] : current.clouds()) {
    bool hasLostWork = member.checkpoints().empty()
                           ? furthest > 0
                           : member.is_new() && member.common_step() < furthest;
    if (member.has_sites() && !isAway(site) &&
        (member.sites() != log || member.is_copying() || hasLostWork))
      behind.insert(site);
  }
  return behind;
}

Start Rendezvous::decide() const {
  assert(absent().empty());
  // For each point in training: the clouds whose state exists, and whether they have it themselves.
  std::map<Progress, std::map<CloudId, bool>> states;
  Start start{current.attempt()};
  CommonStep common;
  size_t needed = 0;
  uint64_t newRun = 0;
  start.away = missed();
  start.blank = blank();
  std::set<CloudId> behind = findSitesBehind(start.sites);
  CloudId donor = cloudCount;
  for (const auto &[holder, member] : current.clouds()) {
    if (start.away.contains(holder))
      continue;
    start.run = std::max(start.run, member.run());
    newRun = std::max(newRun, member.process());
    start.promisedTerm = std::max(start.promisedTerm, member.promised_term());
    common.furthest = std::max(common.furthest, member.common_step());
    if (behind.contains(holder) && behind.size() + missed().size() < cloudCount)
      continue;
    common.add({.commonStep = member.common_step(),
                .healthyStep = member.healthy_step(),
                .hasDiverged = member.has_diverged()});
    if (member.is_away())
      start.away.insert(holder);
    if (member.is_away() || member.may_be_away())
      continue;
    ++needed;
    donor = std::min(donor, holder);
    for (const proto::Checkpoint &held : member.checkpoints())
      if (held.cloud() < cloudCount && held.step() > 0)
        states[{held.step(), held.history()}][held.cloud()] |= held.cloud() == holder;
  }

  if (start.run == 0)
    start.run = newRun;
  start.healthyStep = common.healthy;
  start.hasDiverged = common.hasDiverged;
  start.furthestStep = common.hasDiverged ? common.healthy : common.furthest;
  std::map<int64_t, Progress> heldByAll;
  for (const auto &[progress, clouds] : states) {
    common.saved.insert(progress.step);
    if (clouds.size() == needed)
      heldByAll[progress.step] = progress;
  }
  if (int64_t step = common.choose([&](int64_t saved) { return heldByAll.contains(saved); }))
    start.progress = heldByAll[step];
  // A cloud that came back from its mirror may have nothing as old as the healthy checkpoint.
  else if (common.healthy > 0 && !heldByAll.empty())
    start.progress = heldByAll.begin()->second;
  for (CloudId site : start.progress.step > 0 ? behind : std::set<CloudId>())
    if (site != donor)
      start.donors[site] = donor;
  for (auto [cloud, isOwn] : states[start.progress])
    if (!isOwn)
      start.lacking.insert(cloud);
  for (const auto &[holder, member] : current.clouds())
    for (const proto::Checkpoint &held : member.checkpoints())
      if (held.cloud() != holder && held.step() <= start.progress.step &&
          states[{held.step(), held.history()}].size() == needed)
        start.mirrored[held.cloud()] = std::max(start.mirrored[held.cloud()], held.step());
  if (start.progress.step == 0 && start.furthestStep > 0 && !awaitsFirstMirror())
    start.lostStep = start.furthestStep;
  start.isFinished = std::ranges::all_of(current.clouds(), [&](const auto &entry) {
    const auto &[holder, member] = entry;
    bool isMirrored =
        start.mirrored.contains(holder) && start.mirrored.at(holder) == start.progress.step;
    return isAway(holder) || (member.has_finished() && !behind.contains(holder) &&
                              member.common_step() <= start.progress.step &&
                              start.progress.step > 0 && (!member.has_mirror() || isMirrored));
  });
  return start;
}

/// Until a mirror's first copy has arrived, it stands for the initial weights. This tells whether
/// some clouds come with nothing, and all of those have mirrors.
bool Rendezvous::awaitsFirstMirror() const {
  bool isAnyEmpty = false;
  for (const auto &[holder, member] : current.clouds()) {
    if (isAway(holder) || member.may_be_away() || member.common_step() > 0 ||
        !member.checkpoints().empty())
      continue;
    if (!member.has_mirror())
      return false;
    isAnyEmpty = true;
  }
  return isAnyEmpty;
}

} // namespace neb
