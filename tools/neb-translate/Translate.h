// What `neb-translate` can import. Both print the module to `output`, where `-` is standard output.
#pragma once

#include "support/Error.h"
#include "tools/neb-compile/Options.h"

namespace neb {

struct PrintOptions {
  std::string output = "-";
  bool withLocations = false;
};

/// Each of `dimensions` is `name=size`, for a symbolic axis of the inputs.
Status translateModel(const std::filesystem::path &file, const std::vector<std::string> &dimensions,
                      const PrintOptions &printing);

Status translateJob(const JobOptions &options, const PrintOptions &printing);

} // namespace neb
