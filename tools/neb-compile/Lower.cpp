#include "tools/neb-compile/Lower.h"

#include "bundle/DataParallel.h"
#include "bundle/Ensemble.h"
#include "bundle/SvdFactors.h"
#include "frontends/job/Joining.h"
#include "frontends/job/Parts.h"
#include "frontends/job/TensorData.h"
#include "passes/Pipeline.h"
#include "passes/link/Streams.h"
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

  if (job.isEnsemble())
    return lowerModels(context, source, parts);
  if (!job.train.dataParallel)
    return lowerPart(context, parts.front());
  NEB_ASSIGN(std::vector<bundle::Compilation> lowered,
             lowerSideBySide(context, job, parts, nullptr));
  return bundle::linkClouds(job, std::move(lowered));
}

} // namespace neb
