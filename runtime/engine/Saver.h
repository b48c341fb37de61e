// Saves checkpoints in the background, and removes old ones once all clouds hold a newer one.
#pragma once

#include "runtime/engine/Mirroring.h"

#include <map>

namespace neb {

class Saver {
public:
  Saver(LocalCloud &cloud, Executor &disk, Noticeboard &notices, Mirroring &mirroring,
        int64_t restoredStep);

  /// Micro-batches leave the weights and the optimizer's state alone, so they are written straight
  /// from the device while the next step runs. Only its update must wait, for `isReading` to end.
  /// A failure costs a warning and this one checkpoint.
  void save(Progress progress);
  bool isReading() const { return reading; }

  /// Takes any cloud's word on a checkpoint, this one's too.
  void note(CloudId origin, const proto::Saved &report);

  /// Removes these checkpoints, and the old ones that are neither to be kept nor pinned by a
  /// mirror.
  void removeSpare(std::vector<int64_t> steps = {});

  bool busy() const { return jobs.busy(); }
  int64_t newestStep() const { return savedStep; }
  int64_t newestCommonStep() const { return common.empty() ? 0 : common.back(); }
  /// The outcome of the last save.
  const Status &status() const { return lastStatus; }

private:
  void conclude(int64_t step, Status status);
  void prune(int64_t step, bool isCommon);

  LocalCloud &cloud;
  Executor &disk;
  Noticeboard &notices;
  Mirroring &mirroring;
  Jobs jobs;
  bool reading = false;
  int64_t savedStep;
  Status lastStatus;
  std::vector<int64_t> common; ///< The kept checkpoints that all clouds have held, oldest first.
  /// For steps that not all clouds are known to hold: whether each that has spoken does.
  std::map<int64_t, std::map<CloudId, bool>> reports;
};

} // namespace neb
