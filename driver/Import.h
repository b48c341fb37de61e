// From an open job of any kind to the one module that the passes take.
#pragma once

#include "bundle/Compilation.h"
#include "driver/Diagnostics.h"
#include "driver/OpenJob.h"

namespace neb {

/// What is compiled apart: the work of one loss, or of one data-parallel cloud.
struct Part {
  /// With its own models, clouds and data sets, and its share of the batch.
  OpenJob source;
  job::Batching batching;
  /// Its data sets side by side. Unset for the consumer of streams.
  std::optional<job::Manifest> data;
  /// The number of the data set that draws its rows.
  int64_t firstDataSet = 0;
};

struct ImportedJob {
  mlir::OwningOpRef<mlir::ModuleOp> module;
  std::vector<Part> parts;
  std::vector<bundle::DataSet> data;
};

/// Tensor files are prepared in `scratch`, unless that is empty.
Result<ImportedJob> importJob(mlir::MLIRContext &context, Diagnostics &diagnostics, OpenJob source,
                              const std::filesystem::path &scratch = {});

} // namespace neb
