// `neb-run --self-test`: runs the conformance cases on this machine's devices.
//
// The compiler has run beforehand, and left this folder:
//
//   cases/<group>.safetensors      Arguments and expected values, the same for every device.
//   <device>.<variant>/empty/      A program without stages. If it opens, the device is present.
//   <device>.<variant>/<group>/    The group's program, and its tolerances.
#pragma once

#include "runtime/device/Device.h"

#include <optional>
#include <string>
#include <vector>

namespace neb::selftest {

constexpr const char *kCasesFolder = "cases";
constexpr const char *kEmptyProgram = "empty";

/// For each case of a program; none for a case that the device's arithmetic cannot hold.
using Tolerances = std::vector<std::optional<double>>;
Status writeTolerances(const std::filesystem::path &programFolder, const Tolerances &tolerances);

struct Outcome {
  size_t passed = 0;
  size_t leftOut = 0;
  std::vector<std::string> failures; ///< Each starts with its case's name and a colon.
};

Result<Outcome> runGroup(std::string_view device, const std::filesystem::path &programFolder,
                         const std::filesystem::path &casesFile);

/// Prints a line for each target and group. A `device` that is not empty selects its targets, by
/// kind or by the whole name. Fails if a case does, or if no target is present. It forks for
/// each group, so the caller must have started no threads and opened no device.
Status runSelfTest(const std::filesystem::path &folder, std::string_view device);

/// Where a build or an installation keeps the folder, seen from this program.
std::filesystem::path usualFolder();

} // namespace neb::selftest
