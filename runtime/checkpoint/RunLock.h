// One process at a time uses a run folder.
#pragma once

#include "support/FileLock.h"
#include "support/Units.h"

namespace neb {

Result<FileLock> lockRunFolder(const std::filesystem::path &folder);

/// Gives the folder's last user this long to end. Ranks outlive a killed mpirun by a moment.
void awaitRunFolder(const std::filesystem::path &folder, Seconds limit);

} // namespace neb
