// The one rule for which saved step a run goes on from. Clouds apply it to what they tell each
// other (engine/Rendezvous.h), and tools to what lies in the run folders (SavedRun.h).
#pragma once

#include "runtime/checkpoint/RunFile.h"

#include <algorithm>
#include <functional>
#include <set>

namespace neb {

struct CommonStep {
  /// Takes one cloud's view. Any may have missed the last news, so the furthest counts.
  void add(const Milestones &reached) {
    furthest = std::max(furthest, reached.commonStep);
    healthy = std::max(healthy, reached.healthyStep);
    hasDiverged |= reached.hasDiverged;
  }

  /// The last step that no divergence has ruined.
  int64_t lastUsable() const { return hasDiverged ? healthy : INT64_MAX; }

  /// The newest usable one of the `saved` steps that all clouds hold, or 0. Asks newest first.
  int64_t choose(const std::function<bool(int64_t)> &isHeldByAll) const {
    auto found = std::find_if(saved.lower_bound(lastUsable()), saved.end(), isHeldByAll);
    return found == saved.end() ? 0 : *found;
  }

  std::set<int64_t, std::greater<>> saved; ///< By any cloud.
  int64_t furthest = 0;                    ///< The newest that all clouds once held.
  int64_t healthy = 0;
  bool hasDiverged = false;
};

} // namespace neb
