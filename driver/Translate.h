// What `neb-translate` can import and export.
#pragma once

#include "driver/Options.h"
#include "support/Error.h"

namespace neb {

struct PrintOptions {
  std::string output = "-"; ///< The default is standard output.
  bool withLocations = false;
};

/// Each of `dimensions` is `name=size`, for a symbolic axis of the inputs.
Status translateModel(const std::filesystem::path &file, const std::vector<std::string> &dimensions,
                      const PrintOptions &printing);

Status translateJob(const JobOptions &options, const PrintOptions &printing);

/// Writes each stage of the IR in `file` as `folder/<graph>/<stage>.onnx`, and prints those names.
Status exportStages(const std::filesystem::path &file, const std::filesystem::path &folder);

} // namespace neb
