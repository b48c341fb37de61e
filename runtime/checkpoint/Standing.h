// How a run's evaluations have fared, for `train.keep_best` and `train.patience`.
#pragma once

#include <cstdint>
#include <string>

namespace neb {

struct Standing {
  std::string score; ///< Its name; empty if the run keeps no best step.
  int64_t bestStep = 0;
  double bestValue = 0;
  int64_t judgedStep = 0; ///< That of the last evaluation.
  int64_t misses = 0;     ///< The evaluations since the best.
  int64_t lastStep = 0;   ///< The step at which this held.
};

} // namespace neb
