// One cloud's checkpoints: a folder `step-<N>` for each, which is whole if it exists.
#pragma once

#include "runtime/checkpoint/Standing.h"
#include "runtime/checkpoint/Variables.h"

#include <filesystem>
#include <functional>
#include <vector>

namespace neb {

/// A point in training. Data order and dropout follow from the step, so there is no other state.
struct Progress {
  int64_t step = 0;
  uint64_t history = 0; ///< See `proto::Checkpoint`.

  auto operator<=>(const Progress &) const = default;
};

/// A checkpoint's folder, and what its state.json says.
struct SavedCheckpoint {
  std::filesystem::path path;
  Progress progress;
  std::string planHash;
  std::string cloud;
  std::vector<std::string> clouds; ///< All of the job's.
  bool isEnough = false;           ///< It is of a site, and the others may have been away.
};

/// The numbers of the folders `step-<N>` in `folder`, in order, whatever they hold.
std::vector<int64_t> stepsIn(const std::filesystem::path &folder);
/// The checkpoints of any plan and cloud there, the oldest first.
std::vector<SavedCheckpoint> listCheckpoints(const std::filesystem::path &folder);
/// Checks a checkpoint's files against their digests.
Status verifyCheckpoint(const std::filesystem::path &checkpoint);
/// Its weights and its optimizer's state.
Result<std::vector<SafetensorsFile>> openCheckpoint(const std::filesystem::path &checkpoint);

/// Empty unless the checkpoint is of a run that keeps its best step.
Standing readStanding(const std::filesystem::path &checkpoint);

/// The weights of the standing's best step, if that is an earlier one.
constexpr const char *kBestWeightsFile = "best.safetensors";

/// Fills a file with the variables of one kind, as `Variables::write` does.
using TensorSource =
    std::function<Result<SafetensorsWriter>(Variables::Kind, const std::filesystem::path &)>;

/// One thread at a time uses a store.
class CheckpointStore {
public:
  CheckpointStore(std::filesystem::path folder, const proto::Bundle &bundle, uint32_t cloud)
      : folder(std::move(folder)), bundle(bundle), cloudName(bundle.clouds(int(cloud)).name()) {}

  /// The checkpoints of this plan and cloud, the oldest first.
  std::vector<Progress> list() const;

  /// The first half of saving, after which the variables may change.
  /// The weights of an earlier best step come from `writeBest`, or else from a checkpoint here.
  Status draft(Progress progress, const TensorSource &writeTensors, Standing standing = {},
               const TensorSource &writeBest = {});
  /// The second half, which waits for the disk. If either half fails, nothing is left behind.
  Status commit();

  /// For a step that was saved before it was evaluated.
  Status amend(int64_t step, const Standing &standing);
  /// A fresh one, unless that step is here and was judged by `score`.
  Standing standingAt(int64_t step, const std::string &score) const;

  Status verify(int64_t step) const { return verifyCheckpoint(pathOf(step)); }
  Status load(int64_t step, Variables &variables) const;

  /// A checkpoint's files, for copying to another store. Any thread may call this.
  Result<std::vector<MappedFile>> open(int64_t step) const;
  /// Takes those files' bytes, in order. The first file's first piece starts a copy.
  Status addPiece(size_t file, size_t offset, std::span<const std::byte> bytes);
  /// Checks the copy, which then replaces all other checkpoints here. It may be another site's.
  Status adoptPieces(int64_t step);

  /// Hides a checkpoint from `list`, and keeps its files for the user in `<reason>-<step>`.
  Status setAside(int64_t step, std::string_view reason);
  Status remove(int64_t step);
  /// Removes the checkpoints after `step`, and whatever a crash left half-written.
  Status removeAfter(int64_t step);

  std::filesystem::path pathOf(int64_t step) const;

private:
  Status writeDraft(const TensorSource &writeTensors, const TensorSource &writeBest);
  /// Returns the file's digest.
  Result<std::string> linkBestWeights() const;
  Status completeDraft();
  Status writePiece(size_t file, size_t offset, std::span<const std::byte> bytes);
  Status completeCopy(int64_t step);
  Status cleanUp(Status status);

  std::filesystem::path folder;
  const proto::Bundle &bundle;
  std::string cloudName;
  Progress drafted;
  Standing draftedStanding;
  std::vector<SafetensorsWriter> draftFiles;
  std::vector<AtomicFile> copyFiles;
};

} // namespace neb
