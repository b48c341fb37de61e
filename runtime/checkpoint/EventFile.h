// The scalars that TensorBoard shows. They only repeat the run folder's logs, so no failure to
// write them stops a run.
#pragma once

#include "support/Files.h"
#include "support/Units.h"

#include <map>

namespace neb {

/// One thread at a time uses it.
class EventFile {
public:
  explicit EventFile(std::filesystem::path folder) : folder(std::move(folder)) {}

  /// Removes the event files that Nebula wrote in the folder. The next has a later name, which a
  /// running TensorBoard needs.
  void restart();
  /// `age` is the time since the step ended. What a full disk refuses is written later.
  void append(int64_t step, const std::map<std::string, double> &scalars, Seconds age = {});

private:
  std::filesystem::path folder;
  Descriptor file;
  size_t writtenBytes = 0;
  std::string pending;
};

} // namespace neb
