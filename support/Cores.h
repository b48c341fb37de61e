// How many threads this process can keep busy.
#pragma once

#include <filesystem>
#include <optional>

namespace neb {

/// The whole cores' worth of time that the process's control groups allow it, as in a container,
/// and at least 1. `process` is its folder in /proc.
std::optional<int> coreQuota(const std::filesystem::path &process = "/proc/self");

/// The cores that it may run on, or its quota if that is less. Threads beyond the quota would all
/// be stopped for the rest of each period.
int usableCores();

} // namespace neb
