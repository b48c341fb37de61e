// The OpenVINO devices that an `npu` cloud can name.
#pragma once

#include "support/Error.h"

#include <string>
#include <string_view>

namespace neb::npu {

constexpr double kLargestFp16 = 65504;

struct Target {
  std::string name;
  std::string device; ///< OpenVINO's name for it.
  /// Whether the graphs round every value to fp16 themselves, as an NPU's hardware would.
  bool emulatesFp16 = false;

  bool isProcessor() const { return device == "CPU"; }
  bool computesInFp16() const { return emulatesFp16 || !isProcessor(); }
};

/// An empty name means "NPU".
Result<Target> findTarget(std::string_view name);

} // namespace neb::npu
