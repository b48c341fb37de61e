// The command line that `neb-compile` and `neb-translate --job` have in common.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace neb {

struct JobOptions {
  std::filesystem::path file;
  std::vector<std::string> overrides;
  /// If set, these stand for the job's model and for its data.
  std::filesystem::path onnxFile;
  std::filesystem::path dataFolder;
  /// The plan whose assumed speeds stand, if it is not the one in the output folder.
  std::filesystem::path earlierPlan;
};

} // namespace neb
