// What a toy job must compute, found with no engine: one stage at a time, in the order written,
// each value in memory of its own.
#pragma once

#include "runtime/checkpoint/SiteLog.h"
#include "test/sim/ToyJob.h"

namespace neb::sim {

struct Results {
  std::vector<std::string> weights; ///< By cloud.
  /// The steps are listed as found, so that one that is lost or doubled shows.
  std::vector<std::pair<int64_t, double>> losses;
  std::vector<std::pair<int64_t, double>> evalLosses;
  std::vector<int32_t> predictions;  ///< Of the last evaluation.
  std::vector<size_t> stepsRecorded; ///< By cloud.
};

/// The steps in a cloud's metrics.jsonl.
std::vector<int64_t> readSteps(const ToyJob &job, CloudId cloud);

SiteLog readSiteLog(const ToyJob &job, CloudId site);
SiteLog readNewestSiteLog(const ToyJob &job);

/// A sender that may be away takes part in only the steps that its run folder lists, sites come and
/// go as the newest log says, and links that adapt take the codecs that the first data set's
/// owner lists.
Results computeAlone(const ToyJob &job);

/// Reads the run folders of a finished job.
Results readResults(const ToyJob &job);

/// Fails the test where the run folders differ from `computeAlone`. A full disk may cost
/// predictions.
void expectCorrectResults(const ToyJob &job, bool mayLackPredictions = false);

} // namespace neb::sim
