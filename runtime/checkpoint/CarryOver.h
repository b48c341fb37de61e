// Carries a run on under another partition or other clouds. State is keyed by parameter, so it can
// be dealt out anew: each new bundle gets its share as a checkpoint, which its run starts from.
#pragma once

#include "runtime/checkpoint/RunFolder.h"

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
  /// Takes the run folder, or the mirror, of every cloud.
  static Result<EarlierRun> open(std::span<const std::filesystem::path> runFolders);

  int64_t step() const { return progress.step; }

  /// Refuses a job in which no cloud would have some weight that this run trained.
  Status checkNoneDropped(const std::function<bool(const std::string &)> &jobHas) const;

  /// Adds to a finished bundle its cloud's share of the weights and of the optimizer's state.
  Status carryInto(const std::filesystem::path &bundleFolder) const;

private:
  const TensorView *find(std::string_view name) const;
  Status checkFits(const proto::Variable &variable) const;
  Result<SafetensorsWriter> write(const proto::Bundle &bundle, Variables::Kind kind,
                                  const std::filesystem::path &path) const;

  Progress progress;
  std::filesystem::path anyCheckpoint;
  std::vector<SafetensorsFile> files;
  std::vector<std::string> weightNames;
};

/// Copies the checkpoint that a bundle carries, if any, into a run that has none yet.
Status seedRun(const std::filesystem::path &bundleFolder, const proto::Bundle &bundle,
               RunFolder &run);

} // namespace neb
