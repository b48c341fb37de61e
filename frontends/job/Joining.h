// Lets the models of one loss, and their data sets, pass for one model with one data set.
#pragma once

#include "frontends/job/JobModule.h"

namespace neb::job {

/// `models` are those of `job`, a part from `splitByLoss`. Each feeds the next. Variables are named
/// `<model>/<name>`, and the inputs and axes of a paired data set `<data>/<name>`.
Result<ModelSource> joinModels(const Job &job, std::vector<ModelSource> models);

/// The data sets of such a part side by side, under those names.
Result<Manifest> joinManifests(const Job &job, std::span<const Manifest> sets);

/// The inputs that a stream must bring to `consumer`: the model's own, and the loss's labels.
std::vector<std::string> streamedInputs(const Model &consumer, const ModelSource &source);

/// `producer`, with an output `stream/<input>` for each of the consumer's `inputs`.
Result<ModelSource> withStream(const Job &job, ModelSource producer, const Model &consumer,
                               const std::vector<std::string> &inputs);

/// What the consumer of streams is compiled for.
struct StreamedModel {
  ModelSource source;
  Batching batching;
};

/// `job` is the consumer's part. It gets a bucket for each shape that the graphs of the
/// `producers` put out.
Result<StreamedModel> fitToStreams(const Job &job, ModelSource consumer,
                                   llvm::ArrayRef<mlir::ModuleOp> producers);

} // namespace neb::job
