// Joins the two frontends: from a job with one loss to its module.
#pragma once

#include "driver/Diagnostics.h"
#include "driver/OpenJob.h"
#include "frontends/job/Batching.h"

namespace neb {

struct ImportedPart {
  job::Batching batching;
  mlir::OwningOpRef<mlir::ModuleOp> module;
  /// The data sets side by side. Unset for the consumer of streams.
  std::optional<job::Manifest> data;
};

/// Release 0.1.0 tied all of a file's shared initializers if one was a matrix. A run that carries
/// on keeps its ties; `trained` says which weights it has. Call it before importing.
void keepEarlierTies(const OpenJob &source, llvm::function_ref<bool(const std::string &)> trained);

/// Checks the data against the models. `source` has one loss, and `data` describes its data sets.
/// If it streams to another part, `consumer` is that.
Result<ImportedPart> importPart(mlir::MLIRContext &context, Diagnostics &diagnostics,
                                const OpenJob &source, std::span<const job::Manifest> data,
                                const OpenJob *consumer = nullptr);

/// The same for the part that takes the streams of these `producers`.
Result<ImportedPart> importConsumer(mlir::MLIRContext &context, Diagnostics &diagnostics,
                                    const OpenJob &source,
                                    llvm::ArrayRef<mlir::ModuleOp> producers);

} // namespace neb
