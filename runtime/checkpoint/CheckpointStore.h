// One cloud's checkpoints: a folder `step-<N>` for each, which is whole if it exists.
#pragma once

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
  Status draft(Progress progress, const TensorSource &writeTensors);
  /// The second half, which waits for the disk. If either half fails, nothing is left behind.
  Status commit();

  /// Checks the files against their digests.
  Status verify(int64_t step) const;
  Status load(int64_t step, Variables &variables) const;

  /// A checkpoint's files, for copying to another store. Any thread may call this.
  Result<std::vector<MappedFile>> open(int64_t step) const;
  /// Its weights and its optimizer's state.
  Result<std::vector<SafetensorsFile>> openTensors(int64_t step) const;
  /// Takes those files' bytes, in order. The first file's first piece starts a copy.
  Status addPiece(size_t file, size_t offset, std::span<const std::byte> bytes);
  /// Checks the copy, which then replaces all other checkpoints here.
  Status adoptPieces(int64_t step);

  /// Hides a damaged checkpoint from `list`, and keeps its files for the user.
  Status setAside(int64_t step);
  Status remove(int64_t step);
  /// Removes the checkpoints after `step`, and whatever a crash left half-written.
  Status removeAfter(int64_t step);

  std::filesystem::path pathOf(int64_t step) const;

private:
  Status writeDraft(const TensorSource &writeTensors);
  Status completeDraft();
  Status writePiece(size_t file, size_t offset, std::span<const std::byte> bytes);
  Status completeCopy(int64_t step);
  Status cleanUp(Status status);

  std::filesystem::path folder;
  const proto::Bundle &bundle;
  std::string cloudName;
  Progress drafted;
  std::vector<SafetensorsWriter> draftFiles;
  std::vector<AtomicFile> copyFiles;
};

} // namespace neb
