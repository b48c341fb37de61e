// Settles the number of micro-batches, which must be known before the model's buckets are imported.
#pragma once

#include "frontends/job/JobModule.h"

#include "driver/Diagnostics.h"

namespace neb {

struct ChosenBatching {
  job::Batching batching;
  /// If the planner chose, the module that has its `neb.alternative` ops.
  mlir::OwningOpRef<mlir::ModuleOp> trial;
};

/// Why the model of this forward graph must see each batch whole, or nothing if one graph does not
/// show a reason.
std::optional<std::string> explainWholeBatch(const job::Job &job, GraphOp graph);

/// Keeps the batch whole if cutting it could change the loss. Otherwise, where the job leaves a
/// choice, imports one bucket and has the planner try each batching on it.
Result<ChosenBatching> chooseBatching(mlir::MLIRContext &context, Diagnostics &diagnostics,
                                      const job::Job &job, const job::ModelSource &model,
                                      const job::Manifest &data);

} // namespace neb
