// Saves checkpoints in the background, and removes old ones once all clouds hold a newer one.
#pragma once

#include "runtime/engine/Mirroring.h"

#include <map>

namespace neb {

class Saver {
public:
  Saver(LocalCloud &cloud, Executor &disk, Broadcaster &notices, Mirroring &mirroring,
        int64_t restoredStep, int64_t healthyStep);

  /// Micro-batches leave the weights and the optimizer's state alone, so they are written straight
  /// from the device while the next step runs. Only its update must wait, for `isReading` to end.
  /// A failure costs a warning and this one checkpoint.
  void save(Progress progress);
  /// Gives the newest checkpoint the cloud's present standing.
  void amend();
  bool isReading() const { return reading; }

  /// Takes any cloud's word on a checkpoint, this one's too.
  void note(CloudId origin, const proto::Saved &report);

  /// Tells all clouds that this one has seen a healthy loss since its last save, if that is news.
  void reportHealthy();
  /// Takes that word from any cloud.
  void noteHealthy(int64_t step);

  /// Removes these checkpoints, and the old ones that are neither to be kept, nor the way back from
  /// a divergence, nor pinned by a mirror.
  void removeSpare(std::vector<int64_t> steps = {});

  bool busy() const { return jobs.busy(); }
  int64_t newestStep() const { return savedStep; }
  int64_t newestCommonStep() const { return common.empty() ? 0 : common.back(); }
  /// The outcome of the last save.
  const Status &status() const { return lastStatus; }
  /// The first step whose save met a variable that had overflowed, and that variable.
  const std::optional<std::pair<int64_t, std::string>> &overflow() const { return overflowed; }

private:
  void conclude(int64_t step, Status status);
  void prune(int64_t step, bool isCommon);

  LocalCloud &cloud;
  Executor &disk;
  Broadcaster &notices;
  Mirroring &mirroring;
  Jobs jobs;
  bool reading = false;
  int64_t savedStep;
  Status lastStatus;
  std::optional<std::pair<int64_t, std::string>> overflowed;
  int64_t unreportedStep; ///< The last save, or 0 once this cloud has reported it healthy.
  int64_t healthyStep;
  std::map<int64_t, size_t> healthyReports; ///< For later steps: how many clouds have reported.
  std::vector<int64_t> common; ///< The kept checkpoints that all clouds have held, oldest first.
  /// For steps that not all clouds are known to hold: whether each that has spoken does.
  std::map<int64_t, std::map<CloudId, bool>> reports;
};

} // namespace neb
