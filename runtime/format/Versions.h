// The versions of what the runtime stores and sends. Raise one when a reader of the old form would
// misread the new.
#pragma once

#include <cstdint>

namespace neb {

constexpr uint32_t kBundleVersion = 3;
/// Later versions only add fields, whose defaults mean what version 1 did.
constexpr uint32_t kOldestBundleVersion = 1;
constexpr uint32_t kWireVersion = 3;
constexpr uint32_t kRunFolderVersion = 1;

} // namespace neb
