#include "driver/Lower.h"

#include "bundle/Bundle.h"
#include "driver/MakePlan.h"
#include "driver/Memory.h"
#include "driver/Savings.h"
#include "frontends/job/JobModule.h"
#include "passes/Pipeline.h"
#include "runtime/format/BundleFile.h"

using namespace mlir;

namespace neb {
namespace {

/// The cuts go by the order of use, so a weight that only the next model uses would lie there.
Status checkWeightsAtHome(const job::Job &job, ModuleOp module) {
  SymbolTable symbols(module);
  for (VariableOp weight : module.getOps<VariableOp>()) {
    const job::Model *model = job.findModel(weight.getScope());
    if (!model || !weight.isParameter() || weight.getStoredName())
      continue;
    if (StringRef cloud = symbols.lookup<DeviceOp>(*weight.getDevice()).getCloudName();
        cloud != job.clouds[model->member->cloud].name)
      return badInput(
          "{}: the weight \"{}\" is put out as it is, and so would lie in cloud \"{}\"; "
          "move it to the model that uses it",
          job.where(model->keyOf("source")), weight.getName().str(), cloud.str());
  }
  return {};
}

/// Holds the stages to the runtime's own limits, so that a plan is refused if its bundles would be.
Status checkBundles(const bundle::Compilation &compilation) {
  for (auto [id, cloud] : llvm::enumerate(compilation.job.clouds))
    if (Status fits = checkBundle(bundle::describeCloud(compilation, id)); !fits)
      return badInput("{}: cloud \"{}\" cannot run this plan: {}",
                      compilation.job.where(fmt::format("cloud.{}", id)), cloud.name,
                      fits.error().message);
  return {};
}

Result<bundle::Compilation> lowerToPlan(MLIRContext &context, const OpenJob &source,
                                        const std::filesystem::path &scratch = {}) {
  const job::Job &job = source.job;
  Diagnostics diagnostics(context);
  NEB_ASSIGN(ImportedJob imported, importJob(context, diagnostics, source, scratch));
  ModuleOp module = *imported.module;
  PassManager passes(&context);
  buildPipeline(passes);
  NEB_TRY(diagnostics.check(passes.run(module)));

  for (const Part &part : imported.parts)
    if (part.data)
      NEB_TRY(job::checkLimits(module, part.firstDataSet, *part.data));
  NEB_TRY(checkWeightsAtHome(job, module));
  bundle::Compilation compilation{job,
                                  std::move(imported.data),
                                  {source.values(), job.train.seed, source.fetchesWeights},
                                  std::move(imported.module)};
  NEB_TRY(checkBundles(compilation));
  NEB_ASSIGN(llvm::StringMap<int64_t> compiledBytes, fitTightDevices(compilation));
  compilation.plan = makePlan(compilation, imported.parts, compiledBytes);
  compilation.plan.notes = diagnostics.warnings();
  return compilation;
}

/// Only planning again can tell, since other settings lead to other cuts. Empty if none fits.
std::string findSettingsThatFit(const OpenJob &source) {
  for (Saving &saving : listSavings(source.job)) {
    MLIRContext context;
    Result<bundle::Compilation> other = lowerToPlan(context, source.select(std::move(saving.job)));
    if (other && checkMemory(other->job, other->plan))
      return saving.settings;
  }
  return "";
}

} // namespace

Result<bundle::Compilation> lowerJob(MLIRContext &context, const OpenJob &source,
                                     const std::filesystem::path &scratch) {
  NEB_ASSIGN(bundle::Compilation compilation, lowerToPlan(context, source, scratch));
  if (!checkMemory(source.job, compilation.plan))
    NEB_TRY(checkMemory(source.job, compilation.plan, findSettingsThatFit(source)));
  return compilation;
}

} // namespace neb
