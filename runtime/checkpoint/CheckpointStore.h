// One cloud's checkpoints: a folder `step-<N>` for each, which is whole if it exists.
#pragma once

#include "runtime/checkpoint/Variables.h"

#include <filesystem>
#include <vector>

namespace neb {

/// A point in training. Data order and dropout follow from the step, so there is no other state.
struct Progress {
  int64_t step = 0;
  uint64_t history = 0; ///< See `proto::Progress`.

  bool operator==(const Progress &) const = default;
};

/// One thread at a time uses a store.
class CheckpointStore {
public:
  CheckpointStore(std::filesystem::path folder, const proto::Bundle &bundle)
      : folder(std::move(folder)), bundle(bundle) {}

  /// The checkpoints of this plan and cloud, the oldest first.
  std::vector<Progress> list() const;

  /// The first half of saving, after which the variables may change.
  Status draft(Progress progress, const Variables &variables);
  /// The second half, which waits for the disk. If either half fails, nothing is left behind.
  Status commit();

  /// Checks the files against their digests.
  Status verify(int64_t step) const;
  Status load(int64_t step, Variables &variables) const;

  /// Hides a damaged checkpoint from `list`, and keeps its files for the user.
  Status setAside(int64_t step);
  Status remove(int64_t step);
  /// Removes the checkpoints after `step`, and whatever a crash left half-written.
  Status removeAfter(int64_t step);

  std::filesystem::path pathOf(int64_t step) const;

private:
  Status writeDraft(const Variables &variables);
  Status completeDraft();
  Status cleanUp(Status status);

  std::filesystem::path folder;
  const proto::Bundle &bundle;
  Progress drafted;
  std::vector<SafetensorsWriter> draftFiles;
};

} // namespace neb
