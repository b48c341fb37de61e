// Carries a run on under another partition or other clouds. State is keyed by parameter, so it can
// be dealt out anew: each new bundle gets its share as a checkpoint, which its run starts from.
#pragma once

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/checkpoint/SavedRun.h"

#include <algorithm>
#include <span>

namespace neb {

/// See `proto::Bundle::model`.
using ModelIdentity = std::map<std::string, std::string>;
/// The key of the initial weights' digest. The others are the job's.
constexpr const char *kWeightsIdentity = "weights";

/// Checks that these checkpoints, one of each cloud, hold sound weights of one run of `model`.
Status checkTrainedWeights(std::span<const std::filesystem::path> checkpoints,
                           const ModelIdentity &model);

/// The newest checkpoint that all clouds of a run hold.
class EarlierRun {
public:
  /// Takes the run folder of every cloud, but for those that another's mirrors.
  static Result<EarlierRun> open(std::span<const std::filesystem::path> runFolders,
                                 const CheckpointQuery &query = {});

  int64_t step() const { return common.progress.step; }
  /// Each cloud's folder `step-N`.
  std::vector<std::filesystem::path> checkpoints() const;
  /// Why newer checkpoints would not do.
  const std::vector<std::string> &passedOver() const { return common.passedOver; }

  bool trained(const std::string &weight) const {
    return std::ranges::count(weightNames, weight) > 0;
  }

  /// Refuses a job in which no cloud would have some weight that this run trained.
  Status checkNoneDropped(const std::function<bool(const std::string &)> &jobHas) const;

  /// Adds to a finished bundle its cloud's share of the weights and of the optimizer's state.
  Status carryInto(const std::filesystem::path &bundleFolder) const;

private:
  using Files = std::vector<std::pair<std::string, SafetensorsFile>>; ///< With their clouds' names.

  static const TensorView *find(const Files &files, const proto::Bundle &target,
                                const proto::Variable &variable);
  Status checkFits(const proto::Bundle &target, const proto::Variable &variable) const;
  static Result<SafetensorsWriter> write(const Files &files, const proto::Bundle &bundle,
                                         Variables::Kind kind, const std::filesystem::path &path);

  CommonCheckpoint common;
  Lineage lineage;
  Files files;
  Standing standing;
  Files bestFiles; ///< If its best step is an earlier one.
  std::vector<std::string> weightNames;
};

/// Opens the run folder of a bundle, and gives it the checkpoint that the bundle carries, if any.
/// The folder may be new, or the earlier run's own, whose records then go on. A kill at any point
/// leaves it fit for another call, and for `EarlierRun`.
Result<std::unique_ptr<RunFolder>> openRun(const std::filesystem::path &runFolder,
                                           const std::filesystem::path &bundleFolder,
                                           const proto::Bundle &bundle);

/// The second half of `openRun`.
Status seedRun(const std::filesystem::path &bundleFolder, const proto::Bundle &bundle,
               RunFolder &run);

} // namespace neb
