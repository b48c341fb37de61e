// The instruction sets that kernels are built for. They are whole levels rather than one
// processor's features, so a bundle runs on every machine of its level.
#pragma once

#include "support/Error.h"

#include <array>
#include <string_view>

namespace neb::cpu {

struct Target {
  std::string_view name;
  std::string_view instructions; ///< What the level adds, in the words of a data sheet.
  std::string_view triple;       ///< LLVM's name for the architecture and system.
  std::string_view processor;    ///< LLVM's name for the level.
  int lanes;                     ///< How many f32 values a vector register holds.
  bool runsHere;
};

/// Each architecture's best level comes first.
std::array<Target, 4> knownTargets();

/// An empty name selects the best target that this machine runs.
Result<Target> findTarget(std::string_view name);

} // namespace neb::cpu
