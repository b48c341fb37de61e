#include "runtime/engine/RollCall.h"

#include <algorithm>

namespace neb {

void RollCall::begin(uint64_t attempt) {
  current.Clear();
  current.set_attempt(attempt);
}

bool RollCall::merge(const proto::Roll &other) {
  if (other.attempt() < current.attempt())
    return false;
  bool changed = other.attempt() > current.attempt();
  if (changed)
    begin(other.attempt());
  for (const auto &[cloud, presence] : other.clouds()) {
    auto known = current.clouds().find(cloud);
    bool isKnown = known != current.clouds().end();
    // An entry for this cloud that it has not made is that of an earlier process.
    if (isKnown ? known->second.process() != presence.process() : cloud == self) {
      callAgain();
      return true;
    }
    if (!isKnown && cloud < cloudCount) {
      (*current.mutable_clouds())[cloud] = presence;
      changed = true;
    }
  }
  return changed;
}

void RollCall::excuse(CloudId cloud) {
  if (!current.clouds().contains(cloud))
    (*current.mutable_clouds())[cloud].set_is_away(true);
}

bool RollCall::isExcused(CloudId cloud) const {
  return current.clouds().contains(cloud) && current.clouds().at(cloud).is_away();
}

std::set<CloudId> RollCall::absent() const {
  std::set<CloudId> clouds;
  for (CloudId cloud = 0; cloud < cloudCount; ++cloud)
    if (!current.clouds().contains(cloud))
      clouds.insert(cloud);
  return clouds;
}

Start RollCall::decide() const {
  // For each point in training: the clouds whose state exists, and whether they have it themselves.
  std::map<Progress, std::map<CloudId, bool>> states;
  Start start{current.attempt()};
  size_t needed = 0;
  uint64_t newRun = 0;
  for (const auto &[holder, presence] : current.clouds()) {
    start.run = std::max(start.run, presence.run());
    newRun = std::max(newRun, presence.process());
    start.furthestStep = std::max(start.furthestStep, presence.common_step());
    if (presence.is_away())
      start.away.insert(holder);
    if (presence.is_away() || presence.may_be_away())
      continue;
    ++needed;
    for (const proto::Checkpoint &held : presence.checkpoints())
      if (held.cloud() < cloudCount && held.step() > 0)
        states[{held.step(), held.history()}][held.cloud()] |= held.cloud() == holder;
  }

  if (start.run == 0)
    start.run = newRun;
  for (const auto &[progress, clouds] : states)
    if (clouds.size() == needed)
      start.progress = progress;
  for (auto [cloud, isOwn] : states[start.progress])
    if (!isOwn)
      start.lacking.insert(cloud);
  for (const auto &[holder, presence] : current.clouds())
    for (const proto::Checkpoint &held : presence.checkpoints())
      if (held.cloud() != holder && held.step() <= start.progress.step &&
          states[{held.step(), held.history()}].size() == needed)
        start.mirrored[held.cloud()] = std::max(start.mirrored[held.cloud()], held.step());
  if (start.progress.step == 0 && start.furthestStep > 0)
    start.lostStep = start.furthestStep;
  return start;
}

} // namespace neb
