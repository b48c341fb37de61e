// `neb-run --list-contents`: what a machine holds already, so that it need not be sent again.
#pragma once

#include "support/Error.h"

#include <filesystem>
#include <span>
#include <string>

namespace neb::machine {

/// Maps, as JSON, each file at or under `paths` to the size and SHA-256 of each of its pieces. A
/// tensor starts a new piece, so it has the same ones in whichever file it lies. A path that is
/// missing is no fault.
Result<std::string> listContents(std::span<const std::filesystem::path> paths);

} // namespace neb::machine
