#include "tools/neb-compile/Lower.h"

#include "bundle/DataParallel.h"
#include "bundle/Ensemble.h"
#include "bundle/SvdFactors.h"
#include "frontends/job/Joining.h"
#include "frontends/job/Parts.h"
#include "frontends/job/TensorData.h"
#include "passes/Passes.h"
#include "passes/Pipeline.h"
#include "passes/analysis/Trust.h"
#include "passes/link/Streams.h"
#include "tools/neb-compile/ChooseBatching.h"
#include "tools/neb-compile/Import.h"

using namespace mlir;

namespace neb {
namespace {

namespace fs = std::filesystem;

/// A job with one loss, and what is known of its data sets.
struct Part {
  OpenJob source;
  std::vector<job::Manifest> data;
};

void eraseEvaluation(ModuleOp module) {
  for (GraphOp graph : llvm::make_early_inc_range(module.getOps<GraphOp>()))
    if (graph.getMode() == GraphMode::Eval)
      graph.erase();
}

Result<bundle::Compilation> runPasses(Diagnostics &diagnostics, const Part &part,
                                      ImportedJob imported) {
  const job::Job &job = part.source.job;
  PassManager passes(imported.module->getContext());
  buildPipeline(passes);
  NEB_TRY(diagnostics.check(passes.run(*imported.module)));
  if (imported.data && !imported.data->eval)
    eraseEvaluation(*imported.module);
  if (imported.data)
    NEB_TRY(job::checkLimits(*imported.module, *imported.data));

  std::vector<bundle::DataSet> data;
  for (auto [spec, manifest, folder] : llvm::zip(job.dataSets, part.data, part.source.dataFolders))
    data.push_back({spec.name, job.clouds[spec.owner].name, manifest, folder, job.train.batchSize,
                    /*isPaired=*/!data.empty()});
  bundle::InitialWeights weights(
      bundle::withSvdFactors(std::bind_front(&OpenJob::streamVariable, part.source),
                             *imported.module),
      job.train.seed);
  return bundle::Compilation{job,
                             std::move(data),
                             imported.batching,
                             weights,
                             std::move(imported.module),
                             diagnostics.warnings()};
}

Result<bundle::Compilation> lowerPart(MLIRContext &context, const Part &part,
                                      const OpenJob *consumer = nullptr) {
  Diagnostics diagnostics(context);
  NEB_ASSIGN(ImportedJob imported,
             importJob(context, diagnostics, part.source, part.data, consumer));
  return runPasses(diagnostics, part, std::move(imported));
}

Result<bundle::Compilation> lowerConsumer(MLIRContext &context, Part part,
                                          ArrayRef<bundle::Compilation> producers) {
  SmallVector<ModuleOp> modules;
  part.source.job.train.batchSize = 0;
  for (const bundle::Compilation &producer : producers) {
    modules.push_back(*producer.module);
    part.source.job.train.batchSize += producer.job.train.batchSize;
  }
  Diagnostics diagnostics(context);
  NEB_ASSIGN(ImportedJob imported, importConsumer(context, diagnostics, part.source, modules));
  const job::Job &job = part.source.job;
  for (GraphOp graph : imported.module->getOps<GraphOp>())
    if (std::optional<std::string> why = explainWholeBatch(job, graph))
      return badInput("{}: {}, but a stream brings it a batch in parts and with filler rows; "
                      "compute each row's loss from that row alone",
                      job.where(job.model().keyOf("source")), *why);
  return runPasses(diagnostics, part, std::move(imported));
}

/// Gives each of `parts` its share of the job's batch, and lowers it.
Result<std::vector<bundle::Compilation>> lowerSideBySide(MLIRContext &context, const job::Job &job,
                                                         std::span<Part> parts,
                                                         const OpenJob *consumer) {
  std::vector<int64_t> rows;
  std::vector<double> weights;
  for (const Part &part : parts) {
    rows.push_back(part.data[0].train.rows);
    // The epochs of data-parallel clouds end together.
    weights.push_back(job.isEnsemble() ? part.source.job.data().weight : double(rows.back()));
  }
  std::vector<bundle::Compilation> lowered;
  for (auto [part, share] : llvm::zip(parts, job::shareBatch(job.train.batchSize, rows, weights))) {
    job::Training &train = part.source.job.train;
    train.batchSize = share;
    if (train.microBatches)
      train.microBatches = std::min(*train.microBatches, share);
    NEB_ASSIGN(bundle::Compilation compilation, lowerPart(context, part, consumer));
    lowered.push_back(std::move(compilation));
  }
  return lowered;
}

Result<bundle::Compilation> lowerModels(MLIRContext &context, const OpenJob &source,
                                        std::span<Part> parts) {
  bool hasStreams = parts.size() > 1;
  NEB_ASSIGN(std::vector<bundle::Compilation> lowered,
             lowerSideBySide(context, source.job, parts.first(parts.size() - hasStreams),
                             hasStreams ? &parts.back().source : nullptr));
  if (hasStreams) {
    NEB_ASSIGN(bundle::Compilation consumer, lowerConsumer(context, parts.back(), lowered));
    for (auto [part, producer] : llvm::zip(parts, lowered)) {
      boundStreamedInputs(*producer.module, *consumer.module);
      NEB_ASSIGN(job::Manifest data, job::joinManifests(part.source.job, part.data));
      NEB_TRY(job::checkLimits(*producer.module, data));
    }
    lowered.push_back(std::move(consumer));
  }
  NEB_ASSIGN(bundle::Compilation whole, bundle::linkModels(source.job, std::move(lowered)));
  whole.weights = {std::bind_front(&OpenJob::streamVariable, source), source.job.train.seed};
  return whole;
}

Result<bundle::Compilation> lowerParts(MLIRContext &context, const OpenJob &source,
                                       std::span<Part> parts) {
  const job::Job &job = source.job;
  if (job.isEnsemble())
    return lowerModels(context, source, parts);
  if (!job.train.dataParallel)
    return lowerPart(context, parts.front());
  NEB_ASSIGN(std::vector<bundle::Compilation> lowered,
             lowerSideBySide(context, job, parts, nullptr));
  // Clouds that sync less often take steps of their own, each on its own batch.
  for (const bundle::Compilation &cloud : lowered)
    if (!cloud.batching.whyWhole.empty() && job.train.dataParallel->syncEvery == 1)
      return badInput("{}: {}, so the clouds' shares of a batch would give another loss than the "
                      "whole batch; raise train.sync_every, so that each cloud trains on batches "
                      "of its own",
                      job.where("train.strategy"), cloud.batching.whyWhole);
  return bundle::linkClouds(job, std::move(lowered));
}

TrustPolicy trustPolicyOf(const bundle::Compilation &whole) {
  const job::Job &job = whole.job;
  TrustPolicy policy{.isRehearsal = job.isRehearsal};
  for (const bundle::DataSet &set : whole.data) {
    const job::Data *data = job.findData(set.name);
    std::string key = job.dataSets.size() == 1
                          ? "data.trust"
                          : fmt::format("data.{}.trust", data - job.dataSets.data());
    policy.dataSets.push_back({set.name,
                               set.owner,
                               {data->holders.begin() + 1, data->holders.end()},
                               data->trusted,
                               job.where(key)});
  }
  for (const job::Cloud &cloud : job.clouds)
    if (cloud.mirror)
      policy.mirrors[cloud.name] = job.clouds[*cloud.mirror].name;
  return policy;
}

/// Only the whole program shows where a data set goes, so its parts are verified without trust.
Status verifyTrust(const bundle::Compilation &whole) {
  ModuleOp module = *whole.module;
  trustPolicyOf(whole).attachTo(module);
  Diagnostics diagnostics(*module.getContext());
  PassManager passes(module.getContext());
  passes.addPass(createVerifyPlacementPass());
  return diagnostics.check(passes.run(module));
}

std::vector<job::Job> split(const job::Job &job) {
  if (job.isEnsemble())
    return job::splitByLoss(job);
  if (!job.train.dataParallel)
    return {job};
  std::vector<job::Job> jobs;
  jobs.reserve(job.dataSets.size());
  for (size_t index = 0; index < job.dataSets.size(); ++index)
    jobs.push_back(job::jobOfOneCloud(job, index));
  return jobs;
}

} // namespace

Result<bundle::Compilation> lowerJob(MLIRContext &context, OpenJob source,
                                     const fs::path &scratch) {
  const job::Job &job = source.job;
  std::map<std::string, job::Manifest> manifests;
  for (auto [index, data, folder] : llvm::enumerate(job.dataSets, source.dataFolders)) {
    bool prepares = folder.empty() && !scratch.empty();
    if (prepares)
      folder = scratch / std::to_string(index);
    NEB_ASSIGN(manifests[data.name], prepares
                                         ? job::prepareTensors(job::withDataSet(job, index), folder)
                                         : source.describeData(index));
  }
  std::vector<Part> parts;
  for (job::Job &partJob : split(job)) {
    Part &part = parts.emplace_back(Part{source.select(std::move(partJob))});
    for (const job::Data &data : part.source.job.dataSets)
      part.data.push_back(manifests[data.name]);
  }

  NEB_ASSIGN(bundle::Compilation whole, lowerParts(context, source, parts));
  NEB_TRY(verifyTrust(whole));
  return whole;
}

} // namespace neb
