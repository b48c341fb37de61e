#include "driver/ImportPart.h"

#include "driver/ChooseBatching.h"
#include "frontends/job/DataChecks.h"
#include "frontends/job/Joining.h"

#include <fmt/format.h>
#include <mlir/IR/Verifier.h>

using namespace mlir;

namespace neb {
namespace {

job::ModelSource describeModel(const OnnxModel &model, const job::Model &spec, bool dropout) {
  job::ModelSource source;
  for (const OnnxPort &port : model.inputs()) {
    source.inputs.push_back({port.name, port.dtype});
    for (const OnnxAxis &axis : port.shape)
      source.inputs.back().shape.push_back({axis.size, axis.symbol});
  }
  for (const OnnxPort &port : model.outputs())
    source.outputs.push_back(port.name);
  source.microBatchFactor = model.suitsLargeMicroBatches() ? 8 : 1;
  source.declareVariables = [&model](ModuleOp module) { model.declareVariables(module); };
  int64_t firstStream = spec.member ? spec.member->position * kStreamsPerModel : 0;
  source.importGraph = [&model, dropout,
                        firstStream](ModuleOp module, StringRef name,
                                     const std::map<std::string, int64_t> &axisSizes,
                                     ArrayRef<std::string> outputs) {
    return model.importGraph(module, name,
                             {.axisSizes = axisSizes,
                              .dropout = dropout,
                              .outputs = outputs,
                              .firstStream = firstStream});
  };
  return source;
}

/// Such as "a = b, c = d = ..., ...".
std::string listGroups(ArrayRef<SharedInitializer> groups) {
  constexpr size_t kMostListed = 3;
  std::vector<std::string> listed;
  for (const SharedInitializer &group : groups.take_front(kMostListed))
    listed.push_back(group.name + " = " + group.aliases.front() +
                     (group.aliases.size() > 1 ? " = ..." : ""));
  return fmt::format("{}{}", fmt::join(listed, ", "), groups.size() > kMostListed ? ", ..." : "");
}

void settleSharedInitializers(const job::Model &spec, OnnxModel &model, Diagnostics &diagnostics) {
  if (spec.sharedInitializers) {
    bool ties = spec.sharedInitializers == job::SharedInitializers::Tie;
    model.settleSharedInitializers([&](const SharedInitializer &) { return ties; });
    return;
  }
  std::vector<SharedInitializer> tied, split;
  model.settleSharedInitializers([&](const SharedInitializer &group) {
    (group.looksTied ? tied : split).push_back(group);
    return group.looksTied;
  });
  std::vector<std::string> verdicts;
  if (!tied.empty())
    verdicts.push_back(fmt::format("as one ({})", listGroups(tied)));
  if (!split.empty())
    verdicts.push_back(fmt::format("separately ({})", listGroups(split)));
  if (!verdicts.empty())
    diagnostics.warn(fmt::format(
        "the model stores some weights once under several names, as exporters do both for tied "
        "weights and for equal ones; they train {}, unless model.shared_initializers is \"tie\" or "
        "\"split\"",
        fmt::join(verdicts, " or ")));
}

bool hasDropout(ModuleOp module) {
  return llvm::any_of(module.getOps<GraphOp>(), [](GraphOp graph) {
    InputOp keys = graph.findInput(kRowKeysInput);
    return keys && !keys->use_empty();
  });
}

Result<job::ModelSource> describeModels(const OpenJob &source, Diagnostics &diagnostics) {
  std::vector<job::ModelSource> models;
  for (auto [spec, model] : llvm::zip(source.job.models, source.models)) {
    settleSharedInitializers(spec, *model, diagnostics);
    models.push_back(describeModel(*model, spec, source.job.train.dropout));
  }
  if (!source.job.isEnsemble())
    return models.front();
  return job::joinModels(source.job, std::move(models));
}

} // namespace

void keepEarlierTies(const OpenJob &source, llvm::function_ref<bool(const std::string &)> trained) {
  for (auto [spec, model] : llvm::zip(source.job.models, source.models)) {
    auto wasTied = [&](const SharedInitializer &group) {
      return trained(spec.prefix() + group.name) && !trained(spec.prefix() + group.aliases.front());
    };
    auto wouldPart = [&](const SharedInitializer &group) {
      return wasTied(group) && !group.looksTied;
    };
    if (!spec.sharedInitializers && llvm::any_of(model->sharedInitializers(), wouldPart))
      model->settleSharedInitializers([](const SharedInitializer &) { return true; });
  }
}

Result<ImportedPart> importPart(MLIRContext &context, Diagnostics &diagnostics,
                                const OpenJob &source, std::span<const job::Manifest> data,
                                const OpenJob *consumer) {
  const job::Job &job = source.job;
  NEB_ASSIGN(job::ModelSource model, describeModels(source, diagnostics));
  if (consumer) {
    const job::Model &spec = consumer->job.model();
    auto inputs = job::streamedInputs(spec, describeModel(*consumer->models[0], spec, false));
    NEB_ASSIGN(model, job::withStream(job, std::move(model), spec, inputs));
  }
  ImportedPart imported;
  NEB_ASSIGN(job::Manifest joined, job::joinManifests(job, data));
  NEB_TRY(job::checkShapes(model.inputs, joined));
  NEB_ASSIGN(ChosenBatching choice, chooseBatching(context, diagnostics, job, model, joined));
  imported.batching = choice.batching;
  NEB_ASSIGN(imported.module, job::buildModule(context, job, model, &joined, imported.batching));
  NEB_TRY(diagnostics.check(verify(*imported.module)));
  if (choice.trial)
    for (AlternativeOp other : choice.trial->getOps<AlternativeOp>())
      imported.module->push_back(other.clone());
  if (job.train.dropout && !job.model().onnxFile.empty() && !hasDropout(*imported.module))
    diagnostics.warn("the model has no dropout in training mode, so it trains without; "
                     "train.dropout = false says that this is meant");
  imported.data = std::move(joined);
  return imported;
}

Result<ImportedPart> importConsumer(MLIRContext &context, Diagnostics &diagnostics,
                                    const OpenJob &source, ArrayRef<ModuleOp> producers) {
  NEB_ASSIGN(job::ModelSource model, describeModels(source, diagnostics));
  NEB_ASSIGN(job::StreamedModel fitted, job::fitToStreams(source.job, std::move(model), producers));
  ImportedPart imported{fitted.batching};
  NEB_ASSIGN(imported.module,
             job::buildModule(context, source.job, fitted.source, nullptr, fitted.batching));
  NEB_TRY(diagnostics.check(verify(*imported.module)));
  for (GraphOp graph : imported.module->getOps<GraphOp>())
    if (std::optional<std::string> why = explainWholeBatch(source.job, graph))
      return badInput("{}: {}, but a stream brings it a batch in parts and with filler rows; "
                      "compute each row's loss from that row alone",
                      source.job.where(source.job.model().keyOf("source")), *why);
  return imported;
}

} // namespace neb
