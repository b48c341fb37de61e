// What a run has saved, read from its clouds' run folders without their bundles. Whoever carries a
// run on or exports it asks here which checkpoint that means.
#pragma once

#include "runtime/checkpoint/CheckpointStore.h"
#include "runtime/checkpoint/CommonStep.h"

#include <set>
#include <span>

namespace neb {

/// Every checkpoint in a run folder: its cloud's own first, then those that are stashed, mirrored
/// or of earlier plans.
std::vector<SavedCheckpoint> listAllCheckpoints(const std::filesystem::path &runFolder);

struct CheckpointQuery {
  std::optional<int64_t> step; ///< The newest, if not set.
  /// Each of these clouds gives its newest checkpoint up to the step, or none.
  std::set<std::string> mayBeAway;
  /// Each cloud trains the whole model, so those whose folders were not named are not needed.
  bool anyCloud = false;
  bool checksDigests = true;
};

struct CommonCheckpoint {
  Progress progress;
  std::vector<SavedCheckpoint> checkpoints; ///< In the order of the job's clouds.
  std::vector<std::string> passedOver;      ///< Why newer ones would not do.

  /// The latest that any of the clouds has noted.
  Standing standing() const;
};

class SavedRun {
public:
  /// Takes run folders or mirrors. Those that are missing or empty are no fault.
  explicit SavedRun(std::span<const std::filesystem::path> runFolders);

  /// The newest undamaged checkpoint that all clouds hold, themselves or in a mirror, and that was
  /// not ruined by a divergence.
  Result<CommonCheckpoint> choose(const CheckpointQuery &query) const;

  /// What `neb-run --find-checkpoint` prints.
  std::string describeAsJson(const CheckpointQuery &query) const;

  /// See `proto::Member::run`.
  uint64_t id() const;
  /// The newest step that any cloud has known all to hold.
  int64_t furthestStep() const { return steps.furthest; }

private:
  struct Folder {
    std::filesystem::path path;
    std::optional<RunFile> run;
  };

  Status checkIsOneRun() const;
  std::vector<std::string> neededClouds(const SavedCheckpoint &like,
                                        const CheckpointQuery &query) const;
  Result<SavedCheckpoint> findCopy(const std::string &cloud, const SavedCheckpoint &like,
                                   const CheckpointQuery &query) const;
  Result<CommonCheckpoint> gather(const SavedCheckpoint &like, const CheckpointQuery &query) const;
  void noteUnreadable(int64_t first, int64_t last, std::vector<std::string> &passedOver) const;
  tl::unexpected<Error> explainAbsence(const CheckpointQuery &query) const;

  std::vector<Folder> folders;
  CommonStep steps;
  /// The newest first. Of one step, those that a cloud would itself load come first.
  std::vector<SavedCheckpoint> saved;
  std::map<int64_t, std::filesystem::path> unreadable; ///< Steps, and the folder that has each.
  std::set<std::string> namedClouds;                   ///< Whose own checkpoints the folders hold.
};

} // namespace neb
