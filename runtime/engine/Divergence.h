// How a run that has blown up is noticed, and how it finds its way back.
//
// Weights are often ruined some steps before a number overflows, so a checkpoint that is finite
// may still be useless. A checkpoint is therefore *healthy* only once a later step has had a loss
// that is not far above the run's first. The newest healthy one is never pruned, and a start after
// a divergence goes back to it, or to the initial weights.
#pragma once

#include "runtime/engine/LocalCloud.h"

namespace neb {

/// Judges one cloud's losses. A cloud that knows none finds them all healthy.
class LossWatch {
public:
  /// Takes the first loss from the steps on record.
  void recall(const RunFolder &run);

  /// What shows that training has blown up, if anything does. A finite loss may yet come down
  /// again, so its size counts only at the end.
  std::optional<std::string> findFault(const StepRecord &record, bool isLast);
  std::optional<std::string> findFault(const EvalRecord &record, bool isLast) const;

  /// Of the last step seen.
  bool isHealthy() const;

private:
  /// Returns whether the first loss is still unknown.
  bool note(double loss);
  bool exceeds(std::optional<double> loss, double factor) const;

  std::optional<double> firstLoss;
  std::optional<double> lastLoss;
};

/// Whether these elements of a variable are not finite or, for a weight, larger than any
/// that works. A tensor that began so, as a mask may, is left alone.
bool hasOverflowed(const LocalCloud &cloud, const proto::Variable &variable,
                   std::span<const std::byte> elements);

} // namespace neb
