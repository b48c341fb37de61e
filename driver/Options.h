// The command line that `neb-compile` and `neb-translate --job` have in common.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace neb {

struct JobOptions {
  std::filesystem::path file;
  std::vector<std::string> overrides;
  /// These stand for the job's model, or as `NAME=FILE` for some of several.
  std::vector<std::string> onnxFiles;
  /// In the same way, the folder of the checkpoint that an export's sources name, and its
  /// `REPOSITORY@COMMIT` on the hub.
  std::vector<std::string> checkpoints, hubModels;
  /// Whether bundles only name the weights that have a source.
  bool fetchesWeights = false;
  /// If set, it stands for the job's only data set.
  std::filesystem::path dataFolder;
  /// The plan whose assumed speeds stand, if it is not the one in the output folder.
  std::filesystem::path earlierPlan;
  /// What `nebula` says of the models' files, for the checkpoints to carry; see Origin.h.
  std::string sourcesNote;
  /// See `job::Job::isRehearsal`.
  bool isRehearsal = false;
};

} // namespace neb
