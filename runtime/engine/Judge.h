// With `train.keep_best`, all clouds hear each other's scores after an evaluation, and so arrive at
// the same standing. No step begins until they have, since the weights may have to be saved.
#pragma once

#include "runtime/engine/Broadcaster.h"

namespace neb {

class Judge {
public:
  Judge(const LocalCloud &cloud, Broadcaster &notices) : cloud(cloud), notices(notices) {}

  /// The starting model is not a candidate: whoever wants it has it.
  bool judgesAt(int64_t step) const {
    return !cloud.settings.keepBest.empty() && step > 0 && cloud.evaluatesAt(step);
  }
  /// Tells all clouds what this one knows of that step's evaluation.
  void report(int64_t step, const std::optional<EvalRecord> &evaluation);
  void note(CloudId origin, const proto::Scored &scored) { heard[scored.step()][origin] = scored; }

  bool isSitting() const { return sitting.has_value(); }
  /// While it sits: the clouds that have yet to report.
  std::set<CloudId> awaited() const;
  /// Once all have. An evaluation that is repeated after a restart counts once.
  Result<Standing> conclude();

private:
  const LocalCloud &cloud;
  Broadcaster &notices;
  std::optional<int64_t> sitting; ///< The step.
  std::map<int64_t, std::map<CloudId, proto::Scored>> heard;
};

} // namespace neb
