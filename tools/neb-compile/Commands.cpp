#include "tools/neb-compile/Commands.h"

#include "bundle/Bundle.h"
#include "bundle/DataParallel.h"
#include "bundle/OutputFolder.h"
#include "bundle/SvdFactors.h"
#include "frontends/job/DataParallel.h"
#include "frontends/job/JobModule.h"
#include "frontends/job/TensorData.h"
#include "passes/Pipeline.h"
#include "tools/neb-compile/ModelIdentity.h"
#include "tools/neb-compile/OpenJob.h"

using namespace mlir;

namespace neb {
namespace {

namespace fs = std::filesystem;

void eraseEvaluation(ModuleOp module) {
  for (GraphOp graph : llvm::make_early_inc_range(module.getOps<GraphOp>()))
    if (graph.getMode() == GraphMode::Eval)
      graph.erase();
}

/// Imports the job and runs the passes. The result refers to `source` and `context`.
Result<bundle::Compilation> lower(MLIRContext &context, OpenJob &source, job::Manifest data) {
  Diagnostics diagnostics(context);
  NEB_ASSIGN(ImportedJob imported, source.import(context, diagnostics, data));
  PassManager passes(&context);
  buildPipeline(passes);
  NEB_TRY(diagnostics.check(passes.run(*imported.module)));
  if (!data.eval)
    eraseEvaluation(*imported.module);
  NEB_TRY(job::checkLimits(*imported.module, data));

  bundle::ModelReader readModel = std::bind_front(&OnnxModel::streamVariable, &source.model);
  bundle::InitialWeights weights(bundle::withSvdFactors(std::move(readModel), *imported.module),
                                 source.job.train.seed);
  return bundle::Compilation{source.job,
                             std::move(data),
                             imported.batching,
                             std::move(weights),
                             std::move(imported.module),
                             diagnostics.warnings()};
}

/// With `strategy = "data"`, the job of each data set's owner; else none.
Result<std::vector<OpenJob>> openParts(const OpenJob &source, const JobOptions &options) {
  std::vector<OpenJob> parts;
  const std::optional<job::DataParallel> &strategy = source.job.train.dataParallel;
  for (size_t index = 0; strategy && index < strategy->data.size(); ++index) {
    job::Job job = job::jobOfOneCloud(source.job, index);
    if (index > 0 && !options.dataFolder.empty())
      return badInput("--data: the job has several data sets; give each its folder with --set "
                      "data.NAME.prepared=DATA");
    fs::path folder = index == 0 ? source.dataFolder : job.data.prepared;
    if (folder.empty() && !job.data.isTensors())
      return badInput("{}: this is not .safetensors, so it must be prepared first; run `nebula "
                      "compile`, or name the output of `nebula prepare` in its key prepared",
                      job.where("data.train"));
    NEB_ASSIGN(OnnxModel model, openModel(job, options));
    parts.push_back({std::move(job), std::move(model), folder});
  }
  return parts;
}

/// Prepares tensor files in `scratch`, unless that is empty.
Result<job::Manifest> readData(OpenJob &source, const fs::path &scratch) {
  if (!source.dataFolder.empty() || scratch.empty())
    return source.describeData();
  source.dataFolder = scratch;
  return job::prepareTensors(source.job, scratch);
}

/// Lowers the job whole or, if it has them, part by part.
Result<bundle::Compilation> lower(MLIRContext &context, OpenJob &source, std::span<OpenJob> parts,
                                  const fs::path &scratch = {}) {
  if (parts.empty()) {
    NEB_ASSIGN(job::Manifest data, readData(source, scratch));
    return lower(context, source, std::move(data));
  }
  std::vector<job::Manifest> manifests;
  std::vector<int64_t> rows;
  for (OpenJob &part : parts) {
    NEB_ASSIGN(manifests.emplace_back(),
               readData(part, scratch.empty() ? scratch : scratch / part.job.clouds[0].name));
    rows.push_back(manifests.back().train.rows);
  }
  std::vector<bundle::Compilation> lowered;
  for (auto [part, data, share] :
       llvm::zip(parts, manifests, job::shareBatch(source.job.train.batchSize, rows))) {
    job::Training &train = part.job.train;
    train.batchSize = share;
    if (train.microBatches)
      train.microBatches = std::min(*train.microBatches, share);
    NEB_ASSIGN(bundle::Compilation compilation, lower(context, part, std::move(data)));
    compilation.dataFolder = part.dataFolder;
    lowered.push_back(std::move(compilation));
  }
  source.dataFolder = parts[0].dataFolder;
  return bundle::linkClouds(source.job, std::move(lowered));
}

Result<bundle::Json> planJob(OpenJob &source, std::span<OpenJob> parts) {
  MLIRContext context;
  NEB_ASSIGN(bundle::Compilation compilation, lower(context, source, parts));
  return bundle::makePlan(compilation);
}

Result<std::vector<job::CloudId>> selectClouds(const job::Job &job, const std::string &name) {
  if (Result<job::CloudId> cloud = job.findCloud(name); !cloud && !name.empty())
    return badInput("--cloud {}", cloud.error().message);
  std::vector<job::CloudId> clouds;
  for (auto [id, cloud] : llvm::enumerate(job.clouds)) {
    if (!name.empty() && cloud.name != name)
      continue;
    if (Status known = checkTarget(bundle::targetOf(job, id)); !known)
      return job::blame(job.where(fmt::format("cloud.{}.target", id)), known.error());
    clouds.push_back(id);
  }
  return clouds;
}

/// Bundles that were compiled into different folders have been issued different keys.
void warnOfKeys(const job::Job &job, const fs::path &folder, std::span<const job::CloudId> clouds) {
  for (auto [id, cloud] : llvm::enumerate(job.clouds))
    if (!llvm::is_contained(clouds, id) && cloud.publicKey.empty() &&
        !fs::exists(folder / cloud.name))
      printWarnings({{fmt::format("cloud \"{}\" has no public_key in the job, so its key was made "
                                  "here; compile it into {} too",
                                  cloud.name, folder.string())}});
}

Status compileInto(const bundle::OutputFolder &output, OpenJob &source, std::span<OpenJob> parts,
                   std::span<const job::CloudId> clouds, const std::optional<EarlierRun> &earlier) {
  bundle::Additions additions;
  NEB_ASSIGN(additions.model, identifyModel(source.job, source.model));
  MLIRContext context;
  NEB_ASSIGN(bundle::Compilation compilation, lower(context, source, parts, output.scratch()));
  additions.data = source.dataFolder;
  if (earlier) {
    SymbolTable symbols(parts.empty() ? *compilation.module : *compilation.parts[0].module);
    NEB_TRY(earlier->checkNoneDropped([&](auto &name) { return symbols.lookup(name) != nullptr; }));
    additions.addStart = std::bind_front(&EarlierRun::carryInto, &*earlier);
  }
  NEB_TRY(output.write(compilation, clouds, additions));
  printWarnings(compilation.notes);
  return {};
}

} // namespace

Status printJob(const JobOptions &options) {
  NEB_ASSIGN(job::Job job, job::readJob(options.file, options.overrides));
  fmt::print("{}\n", job.json);
  return {};
}

Status prepareData(const JobOptions &options, const OutputOptions &outputs) {
  NEB_ASSIGN(job::Job whole, job::readJob(options.file, options.overrides));
  NEB_ASSIGN(job::Job job, job::withDataOf(whole, outputs.cloud));
  if (!job.data.isTensors())
    return badInput("{}: --prepare takes .safetensors files in data.train; `nebula prepare` reads "
                    "text",
                    job.where("data.train"));
  NEB_TRY(job::prepareTensors(job, outputs.folder));
  return {};
}

Status printPlan(const JobOptions &options, bool asJson) {
  NEB_ASSIGN(OpenJob source, OpenJob::open(options));
  NEB_TRY(selectClouds(source.job, ""));
  NEB_ASSIGN(std::vector<OpenJob> parts, openParts(source, options));
  NEB_ASSIGN(bundle::Json plan, planJob(source, parts));
  if (parts.size() > 1) {
    source.job = job::asPipeline(source.job);
    bundle::compareWithPipeline(plan, planJob(source, {}));
  }
  printWarnings(plan["notes"].get<std::vector<std::string>>());
  fmt::print("{}", asJson ? bundle::printJson(plan) : bundle::printText(plan));
  return {};
}

Status compileJob(const JobOptions &options, const OutputOptions &outputs) {
  NEB_ASSIGN(OpenJob source, OpenJob::open(options, outputs.folder));
  const job::Job &job = source.job;
  NEB_ASSIGN(std::vector<job::CloudId> clouds, selectClouds(job, outputs.cloud));
  std::optional<EarlierRun> earlier;
  if (!outputs.earlierRun.empty()) {
    NEB_ASSIGN(earlier, EarlierRun::open(outputs.earlierRun));
  }

  NEB_ASSIGN(std::vector<OpenJob> parts, openParts(source, options));
  std::vector<fs::path> files = source.files();
  for (const OpenJob &part : parts)
    llvm::append_range(files, part.files());
  NEB_ASSIGN(bundle::OutputFolder output,
             bundle::OutputFolder::open(outputs.folder, bundle::takeFingerprint(job, files)));
  NEB_ASSIGN(bool isCurrent, earlier ? Result<bool>(false) : output.refresh(job, clouds));
  if (!isCurrent)
    NEB_TRY(compileInto(output, source, parts, clouds, earlier));
  warnOfKeys(job, outputs.folder, clouds);
  return {};
}

} // namespace neb
