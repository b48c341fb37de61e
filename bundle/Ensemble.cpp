#include "bundle/Ensemble.h"

#include "bundle/Linking.h"
#include "ir/Ensemble.h"
#include "passes/Cost.h"
#include "passes/Passes.h"
#include "passes/Topology.h"
#include "passes/link/Streams.h"

using namespace mlir;

namespace neb::bundle {
namespace {

const std::string &nameOf(const Compilation &part) { return part.job.model().member->name; }

OwningOpRef<ModuleOp> linkParts(ArrayRef<Compilation> parts) {
  if (parts.size() == 1)
    return parts.front().module.get().clone();
  SmallVector<NamedProgram> programs;
  for (int64_t data = 0; const Compilation &part : parts) {
    programs.push_back({nameOf(part), *part.module, data});
    data += std::ssize(part.data);
  }
  return linkStreams(ArrayRef(programs).drop_back(), programs.back());
}

/// The cuts go by the order of use, so a weight that only the next model uses would lie there.
Status checkWeightsAtHome(const job::Job &job, ModuleOp module) {
  SymbolTable symbols(module);
  for (VariableOp weight : module.getOps<VariableOp>()) {
    if (!weight.isParameter())
      continue;
    const job::Model &model = *job.findModel(weight.getName().split('/').first);
    if (StringRef site = symbols.lookup<CloudOp>(*weight.getCloud()).getSiteName();
        site != job.clouds[model.member->cloud].name)
      return badInput(
          "{}: the weight \"{}\" is put out as it is, and so would lie in cloud \"{}\"; "
          "move it to the model that uses it",
          job.where(model.keyOf("source")), weight.getName().str(), site.str());
  }
  return {};
}

/// Whether a gradient comes back to `model`, which is in `part`.
bool getsGradient(const job::Model &model, const Compilation &part) {
  if (model.loss != job::Loss::None)
    return false;
  ModuleOp module = *part.module;
  return llvm::any_of(part.job.models, [&](const job::Model &earlier) {
    return earlier.member->position <= model.member->position &&
           llvm::any_of(module.getOps<VariableOp>(), [&](VariableOp variable) {
             return variable.getKind() == VariableKind::Accumulator &&
                    variable.getOf().value_or("").starts_with(earlier.prefix());
           });
  });
}

Json describeModel(const job::Model &model, const Compilation &part) {
  const job::Member &member = *model.member;
  auto data = std::ranges::find(part.data, member.data, &DataSet::name);
  return {{"name", member.name},
          {"cloud", part.job.clouds[member.cloud].name},
          {"data", data == part.data.end() ? Json() : Json(data->name)},
          {"from", member.sources},
          {"has_loss", model.loss != job::Loss::None},
          {"gets_gradient", getsGradient(model, part)},
          {"batch_size", part.job.train.batchSize},
          {"micro_batches", part.batching.microBatches},
          {"buckets", describeBuckets(part.batching)}};
}

} // namespace

Result<Compilation> linkModels(const job::Job &job, std::vector<Compilation> parts) {
  OwningOpRef<ModuleOp> module = linkParts(parts);
  NEB_TRY(checkWeightsAtHome(job, *module));
  for (const job::Link &link : job.links)
    if (!findLink(*module, job.clouds[link.first].name, job.clouds[link.second].name))
      addLink(job, link, Codec(), *module);
  PassManager passes(module->getContext());
  passes.addPass(createVerifyPlacementPass());
  if (failed(passes.run(*module)))
    return badInput("{}: the models cannot be joined", job.where(job.model().keyOf("from")));
  return gatherParts(job, std::move(parts), std::move(module));
}

SmallVector<GraphOp> typicalStepOfModels(const Compilation &compilation) {
  ModuleOp module = *compilation.module;
  if (compilation.parts.size() == 1)
    return typicalStep(module);
  SmallVector<GraphOp> step;
  for (const Compilation &part : llvm::drop_end(compilation.parts))
    for (GraphOp graph : typicalStep(*part.module))
      if (graph.getMode() == GraphMode::Train)
        step.push_back(module.lookupSymbol<GraphOp>(linkedNameOf(nameOf(part), graph.getName())));
  llvm::append_range(step, graphsOf(module, GraphMode::Update));
  return step;
}

StepTime predictStepOfModels(const Compilation &compilation, ArrayRef<GraphOp> step) {
  StepTime time = predictStep(*compilation.module, step);
  time.seconds = 0;
  for (const Compilation &part : compilation.parts)
    time.seconds =
        std::max(time.seconds, predictStep(*part.module, typicalStep(*part.module)).seconds);
  for (const auto &cloud : time.busySeconds)
    time.seconds = std::max(time.seconds, cloud.second);

  Topology topology(*compilation.module);
  DenseMap<int, double> lanes;
  for (GraphOp graph : step) {
    for (TransferOp transfer : graph.getOps<TransferOp>()) {
      int from = topology.indexOf(transfer.getSource()),
          to = topology.indexOf(transfer.getTarget());
      double &busy = lanes[topology.laneOf(from, to)];
      busy += sendingSeconds(topology.links[*topology.linkBetween(from, to)], wireBytes(transfer));
      time.seconds = std::max(time.seconds, busy);
    }
  }
  return time;
}

Json describeModels(const Compilation &compilation) {
  Json models(compilation.job.models.size(), Json());
  for (const Compilation &part : compilation.parts)
    for (const job::Model &model : part.job.models)
      models[model.member->position] = describeModel(model, part);
  return models;
}

} // namespace neb::bundle
