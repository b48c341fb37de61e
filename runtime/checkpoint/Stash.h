// When all clouds go back to an older checkpoint, the one that lacks the newer may only have been
// started with the wrong folder. So the others stash their later work, in a folder laid out as a
// run folder, until the run has passed it or that cloud returns with it.
#pragma once

#include "runtime/checkpoint/CheckpointStore.h"

namespace neb {

/// One thread at a time uses a stash.
class Stash {
public:
  Stash(std::filesystem::path runFolder, const proto::Bundle &bundle);

  /// The oldest first.
  std::vector<Progress> list() const { return store.list(); }
  int64_t newestStep() const;

  /// Takes the checkpoints and predictions after `step`, and a copy of the records.
  Status takeAfter(int64_t step);
  /// Puts all back, in place of whatever has been done since.
  Status giveBack();
  Status clear();

private:
  std::filesystem::path runFolder;
  std::filesystem::path folder;
  CheckpointStore store;
};

} // namespace neb
