#include "driver/Commands.h"

#include "backends/Compilers.h"
#include "bundle/OutputFolder.h"
#include "driver/Diagnostics.h"
#include "driver/ImportPart.h"
#include "driver/Lower.h"
#include "driver/MakePlan.h"
#include "driver/Memory.h"
#include "driver/ModelIdentity.h"
#include "driver/Origin.h"
#include "frontends/job/IdleKeys.h"
#include "frontends/job/Parts.h"
#include "frontends/job/TensorData.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringSet.h>

using namespace mlir;

namespace neb {
namespace {

namespace fs = std::filesystem;

Result<bundle::Plan> planJob(const OpenJob &source) {
  MLIRContext context;
  NEB_ASSIGN(bundle::Compilation compilation, lowerJob(context, source));
  return compilation.plan;
}

/// The data sets that `--cloud` and `--data-set` name.
Result<std::vector<size_t>> selectDataSets(const job::Job &job, const OutputOptions &outputs) {
  std::vector<size_t> selected;
  for (auto [index, data] : llvm::enumerate(job.dataSets))
    if (!outputs.dataSet.empty() ? data.name == outputs.dataSet
        : outputs.cloud.empty()  ? data.owner == job.data().owner
                                 : job.clouds[data.owner].name == outputs.cloud)
      selected.push_back(index);
  bool isOpen = outputs.dataSet.empty() && outputs.cloud.empty();
  if (selected.empty() || (isOpen && selected.size() < job.dataSets.size()))
    return badInput("{}: name the owner of the data to prepare with --cloud", job.where("data"));
  return selected;
}

Result<std::vector<job::CloudId>> selectClouds(const job::Job &job, const std::string &name) {
  if (Result<job::CloudId> cloud = job.findCloud(name); !cloud && !name.empty())
    return badInput("--cloud {}", cloud.error().message);
  std::vector<job::CloudId> clouds;
  for (auto [id, cloud] : llvm::enumerate(job.clouds)) {
    if (!name.empty() && cloud.name != name)
      continue;
    if (Status known = checkTarget(job.targetOf(cloud)); !known)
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

bool isCarriedOn(const job::Job &job, const fs::path &folder,
                 std::span<const job::CloudId> clouds) {
  return llvm::any_of(clouds, [&](job::CloudId id) {
    return fs::exists(folder / job.clouds[id].name / bundle::kStartFolder);
  });
}

Result<EarlierRun> openEarlierRun(const job::Job &job, std::span<const fs::path> runFolders) {
  // A mistyped name would otherwise pass for a lost disk, and an older mirror be taken.
  for (const fs::path &folder : runFolders)
    if (std::error_code ignored; !fs::is_directory(folder, ignored))
      return badInput("--from {}: there is no such folder", folder.string());
  CheckpointQuery query;
  for (const job::Cloud &cloud : job.clouds)
    if (cloud.awayAfter)
      query.mayBeAway.insert(cloud.name);
  NEB_ASSIGN(EarlierRun earlier, EarlierRun::open(runFolders, query));
  if (!earlier.passedOver().empty())
    printWarnings({{"--from passes over " + earlier.passedOver().front()}});
  return earlier;
}

Status compileInto(const bundle::OutputFolder &output, const OpenJob &source,
                   const JobOptions &options, std::span<const job::CloudId> clouds,
                   const std::optional<EarlierRun> &earlier) {
  bundle::Additions additions;
  NEB_ASSIGN(additions.model, identifyModel(source.job, source.models));
  NEB_ASSIGN(additions.ownModel,
             recordOrigins(source, options.sourcesNote,
                           earlier ? earlier->checkpoints() : std::vector<fs::path>()));
  if (earlier)
    keepEarlierTies(source, [&](const std::string &name) { return earlier->trained(name); });
  MLIRContext context;
  NEB_ASSIGN(bundle::Compilation compilation, lowerJob(context, source, output.scratch()));
  if (earlier) {
    llvm::StringSet<> names;
    for (VariableOp variable : compilation.module->getOps<VariableOp>())
      names.insert(variable.getKey());
    NEB_TRY(earlier->checkNoneDropped([&](auto &name) { return names.contains(name); }));
    additions.addStart = std::bind_front(&EarlierRun::carryInto, &*earlier);
  }
  additions.addCode = std::bind_front(generateCode, std::ref(compilation));
  NEB_TRY(output.write(compilation, clouds, additions));
  printWarnings(compilation.plan.notes);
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
  NEB_ASSIGN(std::vector<size_t> selected, selectDataSets(whole, outputs));
  for (size_t index : selected) {
    job::Job job = job::withDataSet(whole, index);
    if (!job.data().isTensors())
      return badInput("{}: --prepare takes .safetensors files in data.train; `nebula prepare` "
                      "reads text",
                      job.where("data.train"));
    NEB_TRY(job::prepareTensors(job, selected.size() > 1 ? outputs.folder / job.data().name
                                                         : outputs.folder));
  }
  return {};
}

Status printPlan(const JobOptions &options, bool asJson) {
  NEB_ASSIGN(OpenJob source, OpenJob::open(options));
  NEB_TRY(selectClouds(source.job, ""));
  NEB_ASSIGN(bundle::Plan plan, planJob(source));
  if (source.job.train.dataParallel && source.job.clouds.size() > 1)
    compareWithPipeline(plan, planJob(source.select(job::asPipeline(source.job))));
  printWarnings(plan.notes);
  printWarnings(job::describeIdleKeys(source.job, plan.steps));
  fmt::print("{}", asJson ? bundle::printJson(plan) : bundle::printText(plan));
  return {};
}

Status compileJob(const JobOptions &options, const OutputOptions &outputs) {
  NEB_ASSIGN(OpenJob source, OpenJob::open(options, outputs.folder));
  const job::Job &job = source.job;
  NEB_ASSIGN(std::vector<job::CloudId> clouds, selectClouds(job, outputs.cloud));
  std::optional<EarlierRun> earlier;
  if (!outputs.earlierRun.empty()) {
    NEB_ASSIGN(earlier, openEarlierRun(job, outputs.earlierRun));
  }

  std::string delivery = options.fetchesWeights ? "from " + llvm::join(options.hubModels, " ") : "";
  NEB_ASSIGN(bundle::OutputFolder output,
             bundle::OutputFolder::open(outputs.folder,
                                        bundle::takeFingerprint(job, source.files(), delivery)));
  NEB_ASSIGN(bool isCurrent, earlier ? Result<bool>(false) : output.refresh(job, clouds));
  bool wasCarried = isCarriedOn(job, outputs.folder, clouds);
  if (!isCurrent)
    NEB_TRY(compileInto(output, source, options, clouds, earlier));
  if (earlier)
    fmt::print(stderr, "The bundles go on from step {} of the earlier run.\n", earlier->step());
  else if (wasCarried && !isCarriedOn(job, outputs.folder, clouds))
    printWarnings({{"these bundles no longer hold an earlier run's state, so a new run folder "
                    "would start at step 0; give --from again if it should not"}});
  warnOfKeys(job, outputs.folder, clouds);
  printWarnings(job::describeIdleKeys(job, output.steps()));
  return {};
}

} // namespace neb
