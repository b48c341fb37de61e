// Joins the two frontends: a job, with its ONNX model open.
#pragma once

#include "frontends/job/Batching.h"
#include "frontends/onnx/OnnxModel.h"
#include "tools/neb-compile/Diagnostics.h"
#include "tools/neb-compile/Options.h"

namespace neb {

struct ImportedJob {
  job::Batching batching;
  mlir::OwningOpRef<mlir::ModuleOp> module;
};

struct OpenJob {
  job::Job job;
  OnnxModel model;
  /// Empty if the data is .safetensors files that are still to be prepared.
  std::filesystem::path dataFolder;

  /// `output` is the folder that the job will be compiled into, if any.
  static Result<OpenJob> open(const JobOptions &options, const std::filesystem::path &output = {});

  /// The model and data files that the result of compiling depends on.
  std::vector<std::filesystem::path> files() const;

  /// Describes the data and writes nothing.
  Result<job::Manifest> describeData() const;

  /// Checks the data against the model, and builds the module that the passes take.
  Result<ImportedJob> import(mlir::MLIRContext &context, Diagnostics &diagnostics,
                             const job::Manifest &data);
};

/// The job's model, which needs no data.
Result<OnnxModel> openModel(const job::Job &job, const JobOptions &options);

} // namespace neb
