#include "bundle/Plan.h"

#include "bundle/CloudProgram.h"
#include "bundle/Timeline.h"
#include "passes/Passes.h"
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

/// What reaches each cloud in the largest bucket and in the update.
llvm::StringMap<Json> listReceived(ModuleOp module) {
  llvm::StringMap<Json> received;
  for (GraphMode mode : {GraphMode::Train, GraphMode::Update, GraphMode::Eval}) {
    SmallVector<GraphOp> graphs = graphsOf(module, mode);
    if (graphs.empty())
      continue;
    GraphOp graph = graphs.back();
    RawValues raw(module, graph);
    for (TransferOp transfer : graph.getOps<TransferOp>())
      received[transfer.getTarget()].push_back(
          {{"from", transfer.getSource().str()},
           {"phase", stringifyEnum(transfer.getInput().getDefiningOp<StageOp>().getPhase()).str()},
           {"type", describe(specOf(transfer.getType()))},
           {"bytes", std::llround(wireBytes(transfer))},
           {"reveals", raw.inputsOf(transfer)}});
  }
  return received;
}

/// The variables, and the tensors that stages hand on for as many micro-batches as may be alive.
int64_t predictMemory(const Compilation &compilation, const CloudProgram &program,
                      StringRef cloud) {
  ModuleOp module = *compilation.module;
  int64_t microBatch = 0;
  for (Operation &op : *graphsOf(module, GraphMode::Train).back().getBody())
    for (Value result : op.getResults())
      microBatch += cloudOf(result) == cloud ? bytesOf(result) : 0;
  int64_t bytes = microBatch * std::min<int64_t>(*findOp<ScheduleOp>(module).getInFlight(),
                                                 compilation.batching.microBatches);
  for (VariableOp variable : program.variables())
    bytes += specOf(variable.getType()).bytes();
  return bytes;
}

Json describeVariables(const CloudProgram &program, VariableKind kind) {
  std::vector<std::string> names;
  int64_t values = 0;
  for (VariableOp variable : program.variables()) {
    if (variable.getKind() != kind)
      continue;
    names.push_back(variable.getName().str());
    values += variable.getTensorType().getNumElements();
  }
  return {{"values", values}, {"names", names}};
}

Result<Json> describeCloud(const Compilation &compilation, job::CloudId id) {
  const job::Job &job = compilation.job;
  const job::Cloud &cloud = job.clouds[id];
  CloudProgram program(*compilation.module, cloud.name);
  int64_t memory = predictMemory(compilation, program, cloud.name);
  if (cloud.memoryBytes && memory > *cloud.memoryBytes)
    return badInput("{}: cloud \"{}\" needs about {}, which is {} more than its memory; use more "
                    "micro-batches or clouds, move a cut, or train fewer weights",
                    job.where(fmt::format("cloud.{}.memory", id)), cloud.name, formatBytes(memory),
                    formatBytes(memory - *cloud.memoryBytes));
  bool isShared = llvm::is_contained(job.data.sharedWith, id);
  return Json{{"name", cloud.name},
              {"device", cloud.device},
              {"threads", cloud.threads ? Json(*cloud.threads) : Json()},
              {"data", id == job.data.owner ? "owner" : (isShared ? "shared" : "none")},
              {"memory_bytes", memory},
              {"trained", describeVariables(program, VariableKind::Weight)},
              {"frozen", describeVariables(program, VariableKind::Frozen)},
              {"buffers", describeVariables(program, VariableKind::Buffer)}};
}

Json describeRoute(const Compilation &compilation) {
  auto route = findOp<RouteOp>(*compilation.module);
  Json segments = Json::array();
  for (auto [index, cloud] : llvm::enumerate(route.getCloudsAttr())) {
    StringRef cut = index == 0 ? "" : cast<StringAttr>(route.getCutsAttr()[index - 1]).getValue();
    segments.push_back({{"cloud", cast<FlatSymbolRefAttr>(cloud).getValue().str()},
                        {"first_weight", cut.empty() ? Json() : Json(cut.str())}});
  }
  return segments;
}

Json describeLinks(ModuleOp module, ArrayRef<GraphOp> step) {
  DenseMap<std::pair<StringRef, StringRef>, double> bytes;
  for (GraphOp graph : step)
    for (TransferOp transfer : graph.getOps<TransferOp>())
      bytes[{transfer.getSource(), transfer.getTarget()}] += wireBytes(transfer);
  Json links = Json::array();
  for (LinkOp link : module.getOps<LinkOp>())
    links.push_back({{"between", Json::array({link.getFirst().str(), link.getSecond().str()})},
                     {"bandwidth", link.getBandwidth() ? Json(*link.getBandwidth()) : Json()},
                     {"rtt", link.getRtt() ? Json(*link.getRtt()) : Json()},
                     {"forward", link.getForward().str()},
                     {"backward", link.getBackward().str()},
                     {"bytes_per_step",
                      {std::llround(bytes[{link.getFirst(), link.getSecond()}]),
                       std::llround(bytes[{link.getSecond(), link.getFirst()}])}}});
  return links;
}

Json describeBuckets(const job::Batching &batching) {
  Json buckets = Json::array();
  for (const job::Bucket &bucket : batching.buckets)
    buckets.push_back({{"rows", bucket.rows}, {"lengths", bucket.axes}, {"share", bucket.share}});
  return buckets;
}

} // namespace

Result<Json> makePlan(const Compilation &compilation) {
  const job::Job &job = compilation.job;
  const job::Manifest &data = compilation.data;
  ModuleOp module = *compilation.module;
  SmallVector<GraphOp> step = typicalStep(module, compilation.batching);
  StepTime time = predictStep(module, step);

  Json clouds = Json::array();
  llvm::StringMap<Json> received = listReceived(module);
  for (auto [id, spec] : llvm::enumerate(job.clouds)) {
    NEB_ASSIGN(Json cloud, describeCloud(compilation, id));
    cloud["busy_seconds_per_step"] = time.busySeconds[spec.name];
    cloud["receives"] = received.contains(spec.name) ? received[spec.name] : Json::array();
    clouds.push_back(std::move(cloud));
  }
  Json links = describeLinks(module, step);
  int64_t bytes = 0;
  for (const Json &link : links)
    for (int64_t direction : link["bytes_per_step"])
      bytes += direction;

  Json plan{{"version", kPlanVersion},
            {"train_rows", data.train.rows},
            {"eval_rows", data.eval ? data.eval->rows : 0},
            {"batch_size", job.train.batchSize},
            {"micro_batches", compilation.batching.microBatches},
            {"in_flight", *findOp<ScheduleOp>(module).getInFlight()},
            {"buckets", describeBuckets(compilation.batching)},
            {"route", describeRoute(compilation)},
            {"clouds", clouds},
            {"links", links},
            {"wire_bytes_per_step", bytes},
            {"predicted_seconds_per_step", time.seconds},
            {"notes", compilation.notes}};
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
