// Carries a run on under another partition or other clouds. State is keyed by parameter, so it can
// be dealt out anew: each new bundle gets its share as a checkpoint, which its run starts from.
#pragma once

#include "runtime/checkpoint/RunFolder.h"

#include <span>

namespace neb {

/// The newest checkpoint that all clouds of a run hold.
class EarlierRun {
public:
  /// Takes the run folder, or the mirror, of every cloud.
  static Result<EarlierRun> open(std::span<const std::filesystem::path> runFolders);

  int64_t step() const { return progress.step; }

  /// Adds to a finished bundle its cloud's share of the weights and of the optimizer's state.
  Status carryInto(const std::filesystem::path &bundleFolder) const;

private:
  const TensorView *find(std::string_view name) const;
  Status checkFits(const proto::Variable &variable) const;
  Result<SafetensorsWriter> write(const proto::Bundle &bundle, Variables::Kind kind,
                                  const std::filesystem::path &path) const;

  Progress progress;
  std::vector<SafetensorsFile> files;
};

/// Copies the checkpoint that a bundle carries, if any, into a run that has none yet.
Status seedRun(const std::filesystem::path &bundleFolder, const proto::Bundle &bundle,
               RunFolder &run);

} // namespace neb
