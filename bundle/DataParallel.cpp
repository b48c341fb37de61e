#include "bundle/DataParallel.h"

#include "bundle/CloudProgram.h"
#include "bundle/Linking.h"
#include "bundle/Timeline.h"
#include "passes/Passes.h"
#include "passes/replicate/Link.h"
#include "passes/replicate/Passes.h"

using namespace mlir;

namespace neb::bundle {
namespace {

constexpr const char *kSeconds = "predicted_seconds_per_step";

/// What the exchange adds to the memory of the fullest of a cloud's devices.
int64_t exchangeBytes(ModuleOp module, GraphOp exchange, StringRef cloud) {
  SymbolTable symbols(module);
  llvm::StringMap<int64_t> bytes;
  DenseSet<Operation *> counted;
  for (Operation &op : *exchange.getBody())
    for (Value result : op.getResults())
      bytes[cloudOf(result)] += bytesOf(result);
  exchange.walk([&](ReadOp read) {
    auto variable = symbols.lookup<VariableOp>(read.getVariable());
    if (variable.getKind() == VariableKind::State && counted.insert(variable).second)
      bytes[*variable.getCloud()] += bytesOf(read);
  });
  int64_t most = 0;
  for (CloudOp device : module.getOps<CloudOp>())
    if (device.getSiteName() == cloud)
      most = std::max(most, bytes.lookup(device.getName()));
  return most;
}

} // namespace

Result<Compilation> linkClouds(const job::Job &job, std::vector<Compilation> parts) {
  OwningOpRef<ModuleOp> module =
      linkModules(llvm::map_to_vector(parts, [](const Compilation &part) { return *part.module; }));
  for (const job::Link &link : job.links)
    addLink(job, link, link.backward, *module);
  double rows = 0;
  for (const Compilation &part : parts)
    rows += part.job.train.batchSize;
  for (const Compilation &part : parts)
    module->lookupSymbol(part.job.clouds[0].name)
        ->setDiscardableAttr(kBatchShareAttr, mlir::Builder(*module).getF64FloatAttr(
                                                  part.job.train.batchSize / rows));

  const job::DataParallel &strategy = *job.train.dataParallel;
  PassManager passes(module->getContext());
  passes.addPass(createExchangeUpdatesPass(
      {strategy.syncEvery, strategy.outerLearningRate, strategy.outerMomentum}));
  passes.addPass(createVerifyPlacementPass());
  if (failed(passes.run(*module)))
    return badInput("{}: the clouds cannot exchange their updates", job.where("train.strategy"));

  return gatherParts(job, std::move(parts), std::move(module));
}

Result<Json> makeDataParallelPlan(const Compilation &compilation) {
  const job::Job &job = compilation.job;
  ModuleOp module = *compilation.module;
  auto exchange = module.lookupSymbol<GraphOp>("exchange");
  int64_t period = job.train.dataParallel->syncEvery;

  Json plan, clouds(job.clouds.size(), Json());
  double slowest = 0;
  int64_t trainRows = 0, evalRows = 0;
  for (const Compilation &part : compilation.parts) {
    NEB_ASSIGN(Json alone, makePlan(part));
    const job::Cloud &spec = part.job.clouds[0];
    Json &cloud = clouds[*job.findCloud(spec.name)] = alone["clouds"][0];
    for (const char *key : {"train_rows", "batch_size", "micro_batches", "buckets"})
      cloud[key] = alone[key];
    int64_t bytes =
        cloud["memory_bytes"].get<int64_t>() + exchangeBytes(module, exchange, spec.name);
    if (bytes > spec.memoryBytes.value_or(bytes))
      return badInput("{}: with the updates that it exchanges, cloud \"{}\" needs about {}; add "
                      "memory or devices, train fewer weights (freeze, lora), or use a pipeline",
                      part.job.where("cloud.0.memory"), spec.name, formatBytes(bytes));
    cloud["memory_bytes"] = bytes;
    slowest = std::max(slowest, alone[kSeconds].get<double>());
    trainRows += alone["train_rows"].get<int64_t>();
    evalRows += alone["eval_rows"].get<int64_t>();
    if (plan.is_null())
      plan = std::move(alone);
  }

  plan.update(Json{{"strategy", "data"},
                   {"sync_every", period},
                   {"train_rows", trainRows},
                   {"eval_rows", evalRows},
                   {"batch_size", job.train.batchSize},
                   {"clouds", clouds},
                   {"route", Json::array()},
                   {kSeconds, slowest + predictStep(module, {exchange}).seconds / period},
                   {"alternatives", Json::array()},
                   {"notes", compilation.notes}});
  describeTraffic(module, {exchange}, {exchange}, period, plan);
  updatePlan(job, plan);
  return plan;
}

void compareWithPipeline(Json &plan, const Result<Json> &pipeline) {
  if (!pipeline) {
    plan["notes"].push_back("there is no pipeline to compare with: " + pipeline.error().message);
    return;
  }
  int64_t bytes = (*pipeline)["wire_bytes_per_step"];
  plan["alternatives"].push_back(
      {{"changes", "strategy"},
       {"to", fmt::format("a pipeline, with all data in {}; it sends {} a step, not {}",
                          (*pipeline)["route"][0]["cloud"].get<std::string>(), formatBytes(bytes),
                          formatBytes(plan["wire_bytes_per_step"]))},
       {kSeconds, (*pipeline)[kSeconds]},
       {"wire_bytes_per_step", bytes},
       {"missing_memory_bytes", 0}});
}

} // namespace neb::bundle
