// A job with its ONNX models open and its data found.
#pragma once

#include "bundle/Weights.h"
#include "driver/Options.h"
#include "frontends/job/Job.h"
#include "frontends/job/Manifest.h"
#include "frontends/onnx/OnnxModel.h"

namespace neb {

/// The parts of a job share its models.
using OpenModels = std::vector<std::shared_ptr<OnnxModel>>;

struct OpenJob {
  job::Job job;
  OpenModels models;
  /// For each data set; empty if it is .safetensors files that are still to be prepared.
  std::vector<std::filesystem::path> dataFolders;
  bool fetchesWeights = false;
  std::shared_ptr<const SafetensorsFile> adapter; ///< The factors of `model.adapter`.

  /// `output` is the folder that the job will be compiled into, if any.
  static Result<OpenJob> open(const JobOptions &options, const std::filesystem::path &output = {});

  /// `part` has some of this job's models and data sets.
  OpenJob select(job::Job part) const;

  /// The model and data files that the result of compiling depends on.
  std::vector<std::filesystem::path> files() const;

  /// Describes a data set and writes nothing.
  Result<job::Manifest> describeData(size_t index) const;

  bundle::ModelValues values() const;
};

/// The job's models, which need no data.
Result<OpenModels> openModels(const job::Job &job, const JobOptions &options);

} // namespace neb
