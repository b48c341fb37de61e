// Turns a job into the module that the passes take.
#pragma once

#include "frontends/job/Batching.h"
#include "ir/Ops.h"

#include <functional>

namespace neb::job {

/// A model's frontend, as far as a job needs it.
struct ModelSource {
  std::vector<ModelInput> inputs;
  std::vector<std::string> outputs;
  std::function<void(mlir::ModuleOp)> declareVariables;
  /// Appends a graph `name` that computes `outputs`, given the size of each symbolic axis.
  std::function<Result<GraphOp>(mlir::ModuleOp, llvm::StringRef name,
                                const std::map<std::string, int64_t> &axisSizes,
                                llvm::ArrayRef<std::string> outputs)>
      importGraph;
  /// How many times the usual tokens it can make use of in a micro-batch.
  double microBatchFactor = 1;
};

/// Devices, links, pins, loss and optimizer, each located at its line of the job; the model's
/// variables, some of them frozen; and a forward graph for each bucket. `data` is null for a model
/// that takes streams, which bring its labels too.
Result<mlir::OwningOpRef<mlir::ModuleOp>> buildModule(mlir::MLIRContext &context, const Job &job,
                                                      const ModelSource &model,
                                                      const Manifest *data,
                                                      const Batching &batching);

/// Checks the data against the limits that the passes found for the inputs of the graphs that take
/// it.
Status checkLimits(mlir::ModuleOp module, int64_t dataSet, const Manifest &data);

} // namespace neb::job
