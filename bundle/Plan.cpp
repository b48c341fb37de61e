#include "bundle/Plan.h"

#include "backends/Backends.h"
#include "bundle/Bundle.h"
#include "bundle/CloudProgram.h"
#include "bundle/DataParallel.h"
#include "bundle/Ensemble.h"
#include "bundle/Timeline.h"
#include "ir/Ensemble.h"
#include "passes/Passes.h"
#include "passes/Topology.h"
#include "passes/analysis/Trust.h"
#include "passes/compress/Codecs.h"
#include "passes/plan/Alternatives.h"
#include "passes/replicate/Attributes.h"
#include "support/Safetensors.h"

#include <set>

using namespace mlir;

namespace neb::bundle {
namespace {

constexpr int kPlanVersion = 1;

/// Finds the tensors of a graph that come from its inputs without passing through a weight.
class RawValues {
public:
  RawValues(ModuleOp module, GraphOp graph) : symbols(module) { trace(*graph.getBody()); }

  /// The inputs that `value` is such a function of. Empty if a weight has a part in it.
  std::set<std::string> inputsOf(Value value) const {
    return learned.contains(value) ? std::set<std::string>() : inputs.lookup(value);
  }

private:
  void flow(Value from, Value to) {
    if (learned.contains(from)) {
      learned.insert(to);
    } else {
      std::set<std::string> names = inputs.lookup(from);
      inputs[to].merge(names);
    }
  }

  void trace(Block &block) {
    for (Operation &op : block) {
      if (auto input = dyn_cast<InputOp>(op)) {
        inputs[input] = {input.getName().str()};
      } else if (auto read = dyn_cast<ReadOp>(op)) {
        if (symbols.lookup<VariableOp>(read.getVariable()).getKind() != VariableKind::Buffer)
          learned.insert(read);
      } else if (auto stage = dyn_cast<StageOp>(op)) {
        Block &body = *stage.getBody();
        for (auto [operand, argument] : llvm::zip(stage.getInputs(), body.getArguments()))
          flow(operand, argument);
        trace(body);
        for (auto [value, result] : llvm::zip(body.back().getOperands(), stage.getResults()))
          flow(value, result);
      } else {
        for (Value operand : op.getOperands())
          for (Value result : op.getResults())
            flow(operand, result);
      }
    }
  }

  SymbolTable symbols;
  DenseSet<Value> learned;
  DenseMap<Value, std::set<std::string>> inputs;
};

/// The job's names of the clouds at a transfer's ends.
std::pair<StringRef, StringRef> sitesOf(TransferOp transfer, const Topology &topology) {
  auto siteOf = [&](StringRef device) {
    return CloudOp(topology.clouds[topology.indexOf(device)]).getSiteName();
  };
  return {siteOf(transfer.getSource()), siteOf(transfer.getTarget())};
}

/// The updates, and the largest other graph of each mode and data set.
SmallVector<GraphOp> largestOfEachKind(ModuleOp module) {
  llvm::MapVector<std::pair<GraphMode, Attribute>, GraphOp> largest;
  for (GraphMode mode : {GraphMode::Train, GraphMode::Update, GraphMode::Eval})
    for (GraphOp graph : firstGraphsOf(module, mode))
      largest[{mode, mode == GraphMode::Update ? graph.getSymNameAttr()
                                               : graph->getDiscardableAttr(kDataAttr)}] = graph;
  return llvm::to_vector(llvm::make_second_range(largest));
}

/// What a transfer shows of the data. A stream does so even where weights had a part in it.
std::set<std::string> revealedBy(TransferOp transfer, const RawValues &raw) {
  if (auto name = transfer->getAttrOfType<StringAttr>(kCarriesAttr))
    return {name.str()};
  return raw.inputsOf(transfer);
}

/// What reaches each cloud in these graphs.
llvm::StringMap<Json> listReceived(ModuleOp module, ArrayRef<GraphOp> graphs) {
  llvm::StringMap<Json> received;
  Topology topology(module);
  for (GraphOp graph : graphs) {
    RawValues raw(module, graph);
    for (TransferOp transfer : graph.getOps<TransferOp>())
      if (auto [source, target] = sitesOf(transfer, topology); source != target)
        received[target].push_back(
            {{"from", source.str()},
             {"phase",
              stringifyEnum(transfer.getInput().getDefiningOp<StageOp>().getPhase()).str()},
             {"type", describe(specOf(transfer.getType()))},
             {"bytes", std::llround(wireBytes(transfer))},
             {"reveals", revealedBy(transfer, raw)}});
  }
  return received;
}

Json describeVariables(ArrayRef<VariableOp> variables, VariableKind kind) {
  std::vector<std::string> names;
  int64_t values = 0;
  for (VariableOp variable : variables) {
    if (variable.getKind() != kind)
      continue;
    names.push_back(variable.getName().str());
    values += variable.getTensorType().getNumElements();
  }
  return {{"values", values}, {"names", names}};
}

/// Says by how much the fullest device is over, and all devices together.
Status checkMemory(const job::Job &job, ModuleOp module, const llvm::StringMap<int64_t> &needs) {
  CloudOp fullest;
  int64_t most = 0, total = 0;
  for (CloudOp cloud : module.getOps<CloudOp>()) {
    int64_t over = cloud.getMemory() ? needs.at(cloud.getName()) - *cloud.getMemory() : 0;
    total += std::max<int64_t>(over, 0);
    if (over > most)
      std::tie(fullest, most) = std::tie(cloud, over);
  }
  if (!fullest)
    return {};
  std::string site = fullest.getSiteName().str();
  return badInput(
      "{}: cloud \"{}\" needs about {}, which is {} more than its memory{}; add memory, "
      "devices or clouds, train fewer weights (freeze, lora), shorten the rows, or "
      "leave the cuts and micro-batches to the planner",
      job.where(fmt::format("cloud.{}.memory", *job.findCloud(site))), site,
      formatBytes(needs.at(fullest.getName())), formatBytes(most),
      total > most ? fmt::format(", and all devices lack {}", formatBytes(total)) : "");
}

/// A cloud's figures are those of its fullest and its busiest device.
Json describeCloud(const job::Job &job, job::CloudId id, ModuleOp module,
                   const llvm::StringMap<int64_t> &memory, const StepTime &time) {
  const job::Cloud &cloud = job.clouds[id];
  llvm::SetVector<VariableOp> variables;
  SmallVector<StageOp> stages;
  Json devices = Json::array();
  for (CloudOp device : module.getOps<CloudOp>()) {
    if (device.getSiteName() != cloud.name)
      continue;
    CloudProgram program(module, device.getName());
    variables.insert_range(program.variables());
    llvm::append_range(stages, program.stages().front());
    devices.push_back({{"memory_bytes", memory.at(device.getName())},
                       {"busy_seconds_per_step", time.busySeconds.lookup(device.getName())},
                       {"in_flight", *device.getInFlight()},
                       {"recomputes", device.getRecompute()}});
  }
  bool isOwner = std::ranges::count(job.dataSets, id, &job::Data::owner) > 0;
  bool isShared = llvm::any_of(
      job.dataSets, [&](const job::Data &data) { return llvm::is_contained(data.sharedWith, id); });
  Json result{{"name", cloud.name},
              {"device", cloud.device},
              {"threads", cloud.threads ? Json(*cloud.threads) : Json()},
              {"replicas", cloud.replicas},
              {"speed", module.lookupSymbol<CloudOp>(cloud.name).getSpeed()},
              {"data", isOwner ? "owner" : (isShared ? "shared" : "none")}};
  for (const Json &device : devices)
    for (const auto &[key, value] : device.items())
      result[key] = std::max(result.value(key, value), value);
  result["devices"] = devices;
  result["host_work"] = listHostWork(targetOf(job, id), stages);
  result["trained"] = describeVariables(variables.getArrayRef(), VariableKind::Weight);
  result["frozen"] = describeVariables(variables.getArrayRef(), VariableKind::Frozen);
  result["buffers"] = describeVariables(variables.getArrayRef(), VariableKind::Buffer);
  return result;
}

Json describeAlternatives(ScheduleOp schedule, double seconds) {
  Json alternatives = Json::array();
  if (!schedule)
    return alternatives;
  for (const plan::Alternative &other : plan::readAlternatives(schedule))
    alternatives.push_back({{"changes", other.topic},
                            {"to", other.choice},
                            {"predicted_seconds_per_step", seconds * other.slowdown},
                            {"missing_memory_bytes", std::llround(other.missingBytes)}});
  return alternatives;
}

Json describeRoute(const Compilation &compilation) {
  auto route = findOp<RouteOp>(*compilation.module);
  Json segments = Json::array();
  if (!route)
    return segments;
  for (auto [index, cloud] : llvm::enumerate(route.getCloudsAttr())) {
    StringRef cut = index == 0 ? "" : cast<StringAttr>(route.getCutsAttr()[index - 1]).getValue();
    segments.push_back({{"cloud", cast<FlatSymbolRefAttr>(cloud).getValue().str()},
                        {"first_weight", cut.empty() ? Json() : Json(cut.str())}});
  }
  return segments;
}

Json describePhases(LinkOp link) {
  Json phases = Json::array();
  for (int64_t step : llvm::map_to_vector(phasesOf(link), firstStepOf))
    phases.push_back({{"from_step", step},
                      {"forward", codecOf(link, Phase::Forward, step).str()},
                      {"backward", codecOf(link, Phase::InputGradient, step).str()}});
  return phases;
}

Json describeLinks(ModuleOp module, ArrayRef<GraphOp> step, int64_t period) {
  DenseMap<std::pair<StringRef, StringRef>, double> bytes;
  Topology topology(module);
  for (GraphOp graph : step)
    for (TransferOp transfer : graph.getOps<TransferOp>())
      bytes[sitesOf(transfer, topology)] += wireBytes(transfer) / period;
  Json links = Json::array();
  for (LinkOp link : topology.links)
    if (link.getFirst() != link.getSecond())
      links.push_back({{"between", Json::array({link.getFirst().str(), link.getSecond().str()})},
                       {"bandwidth", link.getBandwidth() ? Json(*link.getBandwidth()) : Json()},
                       {"rtt", link.getRtt() ? Json(*link.getRtt()) : Json()},
                       {"forward", link.getForward().str()},
                       {"backward", link.getBackward().str()},
                       {"phases", describePhases(link)},
                       {"bytes_per_step",
                        {std::llround(bytes[{link.getFirst(), link.getSecond()}]),
                         std::llround(bytes[{link.getSecond(), link.getFirst()}])}}});
  return links;
}

/// Adds what each cloud `learns` of the data sets that it does not own.
void describeExposures(ModuleOp module, Json &plan) {
  TrustPolicy policy = TrustPolicy::of(module);
  std::vector<Exposure> exposures = findExposures(module, policy);
  for (Json &cloud : plan["clouds"]) {
    Json &learns = cloud["learns"] = Json::array();
    for (const Exposure &exposure : exposures) {
      if (cloud["name"] != exposure.cloud)
        continue;
      const DataTrust &data = policy.dataSets[exposure.data];
      std::vector<std::string> forms;
      forms.reserve(exposure.forms.size());
      for (Exposure::Form form : exposure.forms)
        forms.push_back(nameOf(form).str());
      learns.push_back({{"data", data.name.empty() ? Json() : Json(data.name)},
                        {"from", forms},
                        {"is_shared", llvm::is_contained(data.sharedWith, exposure.cloud)},
                        {"is_trusted", data.allows(exposure.cloud)}});
    }
  }
  plan["missing_trust"] = describeMissingTrust(exposures, policy);
}

} // namespace

Json describeBuckets(const job::Batching &batching) {
  Json buckets = Json::array();
  for (const job::Bucket &bucket : batching.buckets)
    buckets.push_back({{"rows", bucket.rows}, {"lengths", bucket.axes}, {"share", bucket.share}});
  return buckets;
}

void describeTraffic(ModuleOp module, ArrayRef<GraphOp> step, ArrayRef<GraphOp> shown,
                     int64_t period, Json &plan) {
  llvm::StringMap<Json> received = listReceived(module, shown);
  for (Json &cloud : plan["clouds"])
    cloud["receives"] =
        received.try_emplace(cloud["name"].get<std::string>(), Json::array()).first->second;
  plan["links"] = describeLinks(module, step, period);
  int64_t bytes = 0;
  for (const Json &link : plan["links"])
    for (int64_t direction : link["bytes_per_step"])
      bytes += direction;
  plan["wire_bytes_per_step"] = bytes;
  describeExposures(module, plan);
}

Result<Json> makePlan(const Compilation &compilation) {
  const job::Job &job = compilation.job;
  if (job.train.dataParallel)
    return makeDataParallelPlan(compilation);
  ModuleOp module = *compilation.module;
  SmallVector<GraphOp> step =
      job.isEnsemble() ? typicalStepOfModels(compilation) : typicalStep(module);
  StepTime time =
      job.isEnsemble() ? predictStepOfModels(compilation, step) : predictStep(module, step);
  int64_t trainRows = 0, evalRows = 0;
  for (const DataSet &set : compilation.data) {
    trainRows += set.isPaired ? 0 : set.manifest.train.rows;
    evalRows += set.isPaired || !set.manifest.eval ? 0 : set.manifest.eval->rows;
  }

  llvm::StringMap<int64_t> memory = predictMemory(module);
  NEB_TRY(checkMemory(job, module, memory));
  auto schedule = findOp<ScheduleOp>(module);

  Json clouds = Json::array();
  for (job::CloudId id = 0; id < job.clouds.size(); ++id)
    clouds.push_back(describeCloud(job, id, module, memory, time));

  Json plan{{"version", kPlanVersion},
            {"train_rows", trainRows},
            {"eval_rows", evalRows},
            {"batch_size", job.train.batchSize},
            {"micro_batches", compilation.batching.microBatches},
            {"schedule", plan::nameOf(static_cast<ScheduleKind>(job.plan.schedule)).str()},
            {"buckets", describeBuckets(compilation.batching)},
            {"route", describeRoute(compilation)},
            {"clouds", clouds},
            {"predicted_seconds_per_step", time.seconds},
            {"alternatives", describeAlternatives(schedule, time.seconds)},
            {"notes", compilation.notes}};
  if (job.isEnsemble()) {
    plan["models"] = describeModels(compilation);
    // Each model names its cloud.
    llvm::erase_if(plan["alternatives"].get_ref<Json::array_t &>(),
                   [](const Json &other) { return other["changes"] == plan::kFewerClouds.str(); });
  }
  describeTraffic(module, step, largestOfEachKind(module), /*period=*/1, plan);
  updatePlan(job, plan);
  return plan;
}

void updatePlan(const job::Job &job, Json &plan) {
  plan["steps"] = job.train.settingsFor(plan.at("train_rows")).steps;
  for (auto [id, cloud] : llvm::enumerate(job.clouds))
    plan.at("clouds").at(id)["mirror_to"] =
        cloud.mirror ? Json(job.clouds[*cloud.mirror].name) : Json();
  plan["summary"] = printSummary(plan);
}

std::string printJson(const Json &plan) {
  return plan.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

} // namespace neb::bundle
