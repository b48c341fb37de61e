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

std::set<CloudId> RollCall::absent() const {
  std::set<CloudId> clouds;
  for (CloudId cloud = 0; cloud < cloudCount; ++cloud)
    if (!current.clouds().contains(cloud))
      clouds.insert(cloud);
  return clouds;
}

Progress RollCall::commonCheckpoint() const {
  Progress newest;
  for (const proto::Progress &own : current.clouds().at(self).checkpoints()) {
    auto isSame = [&](const proto::Progress &other) {
      return other.step() == own.step() && other.history() == own.history();
    };
    auto holdsIt = [&](const auto &entry) {
      return std::ranges::any_of(entry.second.checkpoints(), isSame);
    };
    if (own.step() > newest.step &&
        std::all_of(current.clouds().begin(), current.clouds().end(), holdsIt))
      newest = {own.step(), own.history()};
  }
  return newest;
}

std::optional<int64_t> RollCall::lostStep() const {
  int64_t step = 0;
  for (const auto &[cloud, presence] : current.clouds())
    step = std::max(step, presence.common_step());
  if (step == 0 || commonCheckpoint().step > 0)
    return std::nullopt;
  return step;
}

bool RollCall::holds(CloudId cloud, int64_t step) const {
  return std::ranges::count(current.clouds().at(cloud).checkpoints(), step,
                            &proto::Progress::step) > 0;
}

} // namespace neb
