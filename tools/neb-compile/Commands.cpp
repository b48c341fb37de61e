#include "tools/neb-compile/Commands.h"

#include "bundle/Bundle.h"
#include "bundle/OutputFolder.h"
#include "bundle/Plan.h"
#include "frontends/job/JobModule.h"
#include "frontends/job/TensorData.h"
#include "passes/Pipeline.h"
#include "runtime/checkpoint/CarryOver.h"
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

  bundle::InitialWeights weights(std::bind_front(&OnnxModel::streamVariable, &source.model),
                                 source.job.train.seed);
  return bundle::Compilation{source.job,
                             std::move(data),
                             imported.batching,
                             std::move(weights),
                             std::move(imported.module),
                             diagnostics.warnings()};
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

Status compileInto(const bundle::OutputFolder &output, OpenJob &source,
                   std::span<const job::CloudId> clouds) {
  bool isPrepared = !source.dataFolder.empty();
  fs::path dataFolder = isPrepared ? source.dataFolder : output.scratch();
  NEB_ASSIGN(job::Manifest data,
             isPrepared ? source.describeData() : job::prepareTensors(source.job, dataFolder));
  MLIRContext context;
  NEB_ASSIGN(bundle::Compilation compilation, lower(context, source, std::move(data)));
  NEB_TRY(output.write(compilation, clouds, dataFolder));
  printWarnings(compilation.notes);
  return {};
}

} // namespace

Status printJob(const JobOptions &options) {
  NEB_ASSIGN(job::Job job, job::readJob(options.file, options.overrides));
  fmt::print("{}\n", job.json);
  return {};
}

Status prepareData(const JobOptions &options, const fs::path &folder) {
  NEB_ASSIGN(job::Job job, job::readJob(options.file, options.overrides));
  if (!job.data.isTensors())
    return badInput("{}: --prepare takes .safetensors files in data.train; `nebula prepare` reads "
                    "text",
                    job.where("data.train"));
  NEB_TRY(job::prepareTensors(job, folder));
  return {};
}

Status printPlan(const JobOptions &options, bool asJson) {
  NEB_ASSIGN(OpenJob source, OpenJob::open(options));
  NEB_TRY(selectClouds(source.job, ""));
  NEB_ASSIGN(job::Manifest data, source.describeData());
  MLIRContext context;
  NEB_ASSIGN(bundle::Compilation compilation, lower(context, source, std::move(data)));
  NEB_ASSIGN(bundle::Json plan, bundle::makePlan(compilation));
  printWarnings(compilation.notes);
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

  NEB_ASSIGN(
      bundle::OutputFolder output,
      bundle::OutputFolder::open(outputs.folder, bundle::takeFingerprint(job, source.files())));
  NEB_ASSIGN(bool isCurrent, output.refresh(job, clouds));
  if (!isCurrent)
    NEB_TRY(compileInto(output, source, clouds));
  for (job::CloudId cloud : clouds) {
    fs::path folder = outputs.folder / job.clouds[cloud].name;
    NEB_TRY(earlier ? earlier->carryInto(folder) : bundle::dropCarriedState(folder));
  }
  warnOfKeys(job, outputs.folder, clouds);
  return {};
}

} // namespace neb
