#include "driver/Import.h"

#include "driver/ImportPart.h"
#include "frontends/job/JobBuilder.h"
#include "frontends/job/Parts.h"
#include "frontends/job/TensorData.h"
#include "passes/compress/Codecs.h"
#include "passes/replicate/SumOverSites.h"

using namespace mlir;

namespace neb {
namespace {

/// By the name of the data set.
using Manifests = std::map<std::string, job::Manifest>;

Result<Manifests> describeData(OpenJob &source, const std::filesystem::path &scratch) {
  Manifests manifests;
  for (auto [index, data, folder] : llvm::enumerate(source.job.dataSets, source.dataFolders)) {
    bool prepares = folder.empty() && !scratch.empty();
    if (prepares)
      folder = scratch / std::to_string(index);
    NEB_ASSIGN(manifests[data.name],
               prepares ? job::prepareTensors(job::withDataSet(source.job, index), folder)
                        : source.describeData(index));
  }
  return manifests;
}

/// Deals out the job's batch among the parts that have data. The consumer of their streams takes
/// all that they get.
void shareBatch(const job::Job &job, const Manifests &manifests, MutableArrayRef<Part> parts) {
  std::vector<int64_t> rows;
  std::vector<double> weights;
  for (const Part &part : parts) {
    if (part.source.job.dataSets.empty())
      continue;
    const job::Data &data = part.source.job.data();
    rows.push_back(manifests.at(data.name).train.rows);
    // The epochs of data-parallel clouds end together.
    weights.push_back(job.isEnsemble() ? data.weight : double(rows.back()));
  }
  std::vector<int64_t> shares = job::shareBatch(job.train.batchSize, rows, weights);
  shares.push_back(llvm::sum_of(shares));
  int64_t first = 0;
  for (auto [part, share] : llvm::zip(parts, shares)) {
    job::Training &train = part.source.job.train;
    if (job.train.dataParallel && job.train.dataParallel->syncEvery == 1) {
      train.wholeBatchSize = shares.back();
      train.firstRow = std::exchange(first, first + share);
    }
    train.batchSize = share;
    if (train.microBatches)
      train.microBatches = std::min(*train.microBatches, share);
  }
}

/// A part is planned before the exchange is built, and must leave room for it.
double estimateExchangeFactor(const job::Job &job) {
  const job::DataParallel &strategy = *job.train.dataParallel;
  SmallVector<Codec> codecs;
  bool mayHide = false;
  for (const job::Link &link : job.links) {
    if (!job.joinsSites(link))
      continue;
    mayHide |= link.bandwidth && strategy.syncEvery > 1;
    codecs.push_back(unlessAutomatic(link.backward, link.bandwidth.has_value()));
    for (const job::CodecPhase &phase : link.phases)
      codecs.push_back(unlessAutomatic(phase.backward, link.bandwidth.has_value()));
    if (mayHide && link.backward.automatic)
      codecs.push_back(safeCodecs().back().backward);
  }
  int anchors = strategy.syncEvery == 1 ? 0 : 1 + (strategy.outerMomentum > 0);
  int inFlight =
      strategy.delay.value_or(mayHide || (job.sitesMayLeave() && strategy.syncEvery > 1)) > 0;
  return anchors + inFlight + estimateHeldBytes(codecs, job.dataSets.size(), job.sitesMayLeave());
}

/// Clouds that sync less often take steps of their own, each on its own batch.
Status checkDivisible(const job::Job &job, const Part &part) {
  if (!job.train.dataParallel || job.train.dataParallel->syncEvery > 1 ||
      part.batching.whyWhole.empty())
    return {};
  return badInput(
      "{}: {}, so the clouds' shares of a batch would give another loss than the "
      "whole batch; raise train.sync_every, so that each cloud trains on batches of its own",
      job.where("train.strategy"), part.batching.whyWhole);
}

} // namespace

Result<ImportedJob> importJob(MLIRContext &context, Diagnostics &diagnostics, OpenJob source,
                              const std::filesystem::path &scratch) {
  const job::Job &job = source.job;
  NEB_ASSIGN(Manifests manifests, describeData(source, scratch));
  ImportedJob imported;
  for (job::Job &own : job::splitIntoParts(job))
    imported.parts.push_back({source.select(std::move(own))});
  if (job.isEnsemble() || job.train.dataParallel)
    shareBatch(job, manifests, imported.parts);

  const OpenJob &last = imported.parts.back().source;
  const OpenJob *consumer = last.job.dataSets.empty() ? &last : nullptr;
  std::vector<OwningOpRef<ModuleOp>> modules;
  for (Part &part : imported.parts) {
    const job::Job &own = part.source.job;
    for (job::Cloud &cloud : part.source.job.clouds)
      cloud.exchangeFactor = job.train.dataParallel ? estimateExchangeFactor(job) : 0;
    part.firstDataSet = std::ssize(imported.data);
    std::vector<job::Manifest> sets;
    for (auto [data, folder] : llvm::zip(own.dataSets, part.source.dataFolders)) {
      imported.data.push_back({data.name, job.findData(data.name)->owner, manifests[data.name],
                               folder, own.train.batchSize, /*isPaired=*/!sets.empty()});
      sets.push_back(manifests[data.name]);
    }
    auto producers = llvm::map_to_vector(modules, [](const auto &module) { return *module; });
    NEB_ASSIGN(ImportedPart made,
               sets.empty() ? importConsumer(context, diagnostics, part.source, producers)
                            : importPart(context, diagnostics, part.source, sets, consumer));
    part.batching = made.batching;
    part.data = made.data;
    NEB_TRY(checkDivisible(job, part));
    findOp<ScheduleOp>(*made.module).setData(part.firstDataSet);
    for (GraphOp graph : made.module->getOps<GraphOp>())
      graph.setData(part.firstDataSet);
    modules.push_back(std::move(made.module));
  }

  bool isWhole = modules.size() == 1 && !job.train.dataParallel;
  imported.module = isWhole ? modules[0].release() : ModuleOp::create(modules[0]->getLoc());
  job::JobBuilder builder(*imported.module, job);
  if (!isWhole) {
    builder.addSurroundings();
    for (OwningOpRef<ModuleOp> &part : modules)
      imported.module->push_back(part.release());
  }
  for (const bundle::DataSet &set : imported.data)
    builder.addDataSet(*job.findData(set.name), set.batchSize);
  builder.addMirrors();
  return imported;
}

} // namespace neb
