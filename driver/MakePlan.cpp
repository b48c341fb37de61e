#include "driver/MakePlan.h"

#include "backends/Compilers.h"
#include "bundle/CloudProgram.h"
#include "driver/Predict.h"
#include "passes/Topology.h"
#include "passes/analysis/Trust.h"
#include "passes/compress/Codecs.h"
#include "passes/plan/Terms.h"
#include "passes/schedule/Footprint.h"
#include "support/Safetensors.h"

#include <llvm/ADT/StringExtras.h>

using namespace mlir;

namespace neb {
namespace {

using bundle::Plan;

std::optional<std::string> unlessEmpty(StringRef text) {
  return text.empty() ? std::nullopt : std::optional(text.str());
}

Plan::Rows rowsOf(const Part &part) {
  return {part.source.job.train.batchSize, part.batching.microBatches, part.batching.buckets};
}

/// The first steps' updates, and their largest other graph of each mode and data set.
SmallVector<GraphOp> largestOfEachKind(ModuleOp module) {
  llvm::MapVector<std::pair<GraphMode, int64_t>, GraphOp> largest;
  for (GraphMode mode : {GraphMode::Train, GraphMode::Update, GraphMode::Eval})
    for (auto [index, graph] : llvm::enumerate(graphsOf(module, mode)))
      if (graph.getFirstStep() == 0)
        largest[{mode, mode == GraphMode::Update ? index : graph.getData()}] = graph;
  return llvm::to_vector(llvm::make_second_range(largest));
}

std::string nameReceived(TransferOp transfer, Phase phase, ArrayRef<std::string> reveals) {
  if (phase == Phase::Evaluation)
    return "";
  if (!reveals.empty())
    return llvm::join(reveals, ", ");
  if (phase == Phase::Norm || phase == Phase::Update)
    return rankOf(transfer) == 0 ? "sums for the update" : "updates";
  return phase == Phase::Forward
             ? "activations"
             : (phase == Phase::InputGradient ? "gradients" : "weight gradients");
}

class PlanReader {
public:
  PlanReader(const bundle::Compilation &compilation, ArrayRef<Part> parts,
             const llvm::StringMap<int64_t> &compiledBytes)
      : job(compilation.job), data(compilation.data), parts(parts), compiledBytes(compiledBytes),
        weights(compilation.weights), module(*compilation.module), symbols(module),
        step(predictStep(module)), footprints(measureFootprints(module)) {}

  Plan read() && {
    for (const bundle::DataSet &set : data) {
      plan.trainRows += set.isPaired ? 0 : set.manifest.train.rows;
      plan.evalRows += set.isPaired || !set.manifest.eval ? 0 : set.manifest.eval->rows;
    }
    plan.rows = rowsOf(job.isEnsemble() ? parts.back() : parts.front());
    plan.rows.batchSize = job.train.batchSize;
    plan.schedule = plan::nameOf(findOp<ScheduleOp>(module).getKind());
    plan.secondsPerStep = step.seconds;
    for (job::CloudId id = 0; id < job.clouds.size(); ++id)
      plan.clouds.push_back(describeCloud(id));
    for (LinkOp link : module.getOps<LinkOp>())
      if (!link.isInner())
        plan.links.push_back(describeLink(link));
    addRoute();
    addParts();
    addReceived();
    addExposures();
    for (AlternativeOp other : module.getOps<AlternativeOp>())
      // Each of several models names its cloud.
      if (bool dropsClouds = other.getTopic() == plan::kFewerClouds;
          !dropsClouds || !job.isEnsemble())
        plan.alternatives.push_back({other.getTopic().str(), other.getChoice().str(),
                                     step.seconds * other.getSlowdown(), other.getMissingBytes(),
                                     other.getDrawback().str(), dropsClouds});
    RunSettings settings = job.train.settingsFor(plan.trainRows);
    plan.steps = settings.steps;
    plan.secondsPerEvaluation =
        predictEvaluation(module, llvm::map_to_vector(data, [](const bundle::DataSet &set) {
                            return set.manifest.eval ? set.manifest.eval->rows : 0;
                          }));
    if (plan.evalRows > 0)
      plan.evaluations =
          settings.evalAtStart +
          (settings.evalEvery > 0 ? llvm::divideCeil(plan.steps, settings.evalEvery) : 1);
    return std::move(plan);
  }

private:
  Plan::Cloud &cloudNamed(StringRef name) { return plan.clouds[*job.findCloud(name)]; }
  StringRef cloudOf(StringRef device) { return symbols.lookup<DeviceOp>(device).getCloudName(); }

  /// That of the slowest link on the way from the first cloud, of those that state one.
  std::optional<double> bandwidthTo(StringRef cloud) {
    Topology topology(module);
    SmallVector<int> path =
        topology.findPath(topology.indexOf(job.clouds[0].name), topology.indexOf(cloud));
    std::optional<double> least;
    for (size_t hop = 1; hop < path.size(); ++hop)
      if (auto own = topology.links[*topology.linkBetween(path[hop - 1], path[hop])].getBandwidth())
        least = std::min(*own, least.value_or(*own));
    return least;
  }

  Plan::Cloud describeCloud(job::CloudId id) {
    const job::Cloud &spec = job.clouds[id];
    Plan::Cloud cloud{spec.name,    spec.device,   traitsOf(job.targetOf(spec)).isHost,
                      spec.threads, spec.replicas, spec.speed.value_or(1)};
    if (spec.site)
      cloud.site = job.clouds[*spec.site].name;
    if (spec.mirror)
      cloud.mirrorTo = job.clouds[*spec.mirror].name;
    for (const job::Data &set : job.dataSets)
      if (set.owner == id || llvm::is_contained(set.sharedWith, id))
        cloud.access =
            std::max(cloud.access, set.owner == id ? Plan::Access::Owner : Plan::Access::Shared);
    bundle::CloudProgram program(module, spec.name);
    for (StringRef name : program.deviceNames()) {
      auto device = symbols.lookup<DeviceOp>(name);
      int64_t inFlight = *device.getInFlight();
      auto compiled =
          compiledBytes.contains(name) ? std::optional(compiledBytes.at(name)) : std::nullopt;
      cloud.devices.push_back(
          {compiled.value_or(std::llround(footprints[name].bytesFor(inFlight))),
           device.getSearchedBytes() + inFlight * device.getSearchedBytesInFlight(), compiled,
           step.busySeconds.lookup(name), inFlight, device.getRecompute()});
    }
    SmallVector<StageOp> stages;
    for (ArrayRef<StageOp> ofDevice : program.stages())
      llvm::append_range(stages, ofDevice);
    cloud.hostWork = listHostWork(job.targetOf(spec), stages);
    cloud.attention = describeAttention(job.targetOf(spec), stages);
    for (VariableOp variable : program.variables())
      if (variable.getKind() == VariableKind::Weight ||
          (variable.getKind() == VariableKind::State && !variable.holdsParameter()))
        cloud.checkpointBytes += specOf(variable.getType()).bytes();
    cloud.delivery = weights.measure(program.variables());
    if (std::optional<double> bandwidth = bandwidthTo(spec.name))
      cloud.delivery.sendSeconds = 8.0 * cloud.delivery.sentBytes / *bandwidth;
    for (VariableOp variable : bundle::InitialWeights::stored(program.variables())) {
      VariableKind kind = variable.getKind();
      Plan::Variables &group = kind == VariableKind::Weight
                                   ? cloud.trained
                                   : (kind == VariableKind::Frozen ? cloud.frozen : cloud.buffers);
      group.values += variable.countValues();
      group.names.push_back(variable.getKey().str());
    }
    return cloud;
  }

  Plan::Link describeLink(LinkOp link) {
    std::vector<Plan::Codecs> codecs;
    for (CodecsAttr phase : link.getAllCodecs())
      codecs.push_back({phase.getFromStep(), phase.getForward().str(), phase.getBackward().str()});
    StringRef first = link.getFirst(), second = link.getSecond();
    return {{first.str(), second.str()},
            link.getBandwidth(),
            link.getRtt(),
            codecs.front(),
            {codecs.begin() + 1, codecs.end()},
            {std::llround(step.wireBytes[{first, second}]),
             std::llround(step.wireBytes[{second, first}])},
            link.getAdapts()};
  }

  void addRoute() {
    auto route = findOp<RouteOp>(module);
    if (!route)
      return;
    for (auto [index, device] :
         llvm::enumerate(route.getDevicesAttr().getAsValueRange<FlatSymbolRefAttr>()))
      plan.route.push_back(
          {device.str(),
           unlessEmpty(index == 0 ? ""
                                  : cast<StringAttr>(route.getCutsAttr()[index - 1]).getValue())});
  }

  void addParts() {
    if (auto exchange = findOp<ExchangeOp>(module)) {
      plan.syncEvery = exchange.getSyncEvery();
      plan.fragments = *exchange.getFragments();
      plan.syncDelay = *exchange.getDelay();
    }
    plan.models.resize(job.isEnsemble() ? job.models.size() : 0);
    for (const Part &part : parts) {
      const job::Job &own = part.source.job;
      if (plan.syncEvery) {
        cloudNamed(own.clouds[0].name).trainRows = part.data->train.rows;
        cloudNamed(own.clouds[0].name).rows = rowsOf(part);
      }
      // A gradient passes through a model if that or one before it trains.
      for (bool trains = false; const job::Model &model : own.models) {
        if (!model.member)
          continue;
        trains |= llvm::any_of(module.getOps<VariableOp>(), [&](VariableOp variable) {
          return variable.getKind() == VariableKind::Accumulator && variable.getOf() &&
                 symbols.lookup<VariableOp>(*variable.getOf()).getScope() == model.scope();
        });
        bool hasLoss = model.loss != job::Loss::None;
        plan.models[model.member->position] = {model.scope(),
                                               own.clouds[model.member->cloud].name,
                                               unlessEmpty(model.member->data),
                                               model.member->sources,
                                               hasLoss,
                                               trains && !hasLoss,
                                               rowsOf(part)};
      }
    }
  }

  void addReceived() {
    for (GraphOp graph : largestOfEachKind(module)) {
      Provenance provenance(graph, symbols);
      for (TransferOp transfer : graph.getOps<TransferOp>()) {
        StringRef source = cloudOf(transfer.getSource()), target = cloudOf(transfer.getTarget());
        if (source == target)
          continue;
        auto reveals = llvm::map_to_vector(provenance[transfer].shown,
                                           [](InputOp input) { return input.getName().str(); });
        llvm::sort(reveals);
        // A stream shows its data even where weights had a part in it.
        if (!transfer.getCarries().empty())
          reveals = {transfer.getCarries().str()};
        Phase phase = transfer.getInput().getDefiningOp<StageOp>().getPhase();
        cloudNamed(target).receives.push_back({source.str(),
                                               stringifyEnum(phase).str(),
                                               describe(specOf(transfer.getType())),
                                               std::llround(estimateBytes(transfer)),
                                               {reveals.begin(), reveals.end()},
                                               nameReceived(transfer, phase, reveals)});
      }
    }
  }

  void addExposures() {
    std::vector<Exposure> exposures = findExposures(module);
    for (auto &[set, cloud, forms] : exposures) {
      Plan::Exposure &learned = cloudNamed(cloud).learns.emplace_back(Plan::Exposure{
          unlessEmpty(set.getName()), {}, set.isSharedWith(cloud), set.allows(cloud)});
      for (Exposure::Form form : forms)
        learned.forms.push_back(nameOf(form).str());
    }
    plan.missingTrust = describeMissingTrust(module, exposures);
  }

  const job::Job &job;
  ArrayRef<bundle::DataSet> data;
  ArrayRef<Part> parts;
  const llvm::StringMap<int64_t> &compiledBytes;
  const bundle::InitialWeights &weights;
  ModuleOp module;
  SymbolTable symbols;
  StepPrediction step;
  llvm::StringMap<Footprint> footprints;
  Plan plan;
};

} // namespace

Plan makePlan(const bundle::Compilation &compilation, ArrayRef<Part> parts,
              const llvm::StringMap<int64_t> &compiledBytes) {
  return PlanReader(compilation, parts, compiledBytes).read();
}

void compareWithPipeline(Plan &plan, const Result<Plan> &pipeline) {
  if (!pipeline)
    return plan.notes.push_back("there is no pipeline to compare with: " +
                                pipeline.error().message);
  int64_t bytes = pipeline->wireBytesPerStep();
  plan.alternatives.push_back(
      {.changes = "strategy",
       .to = fmt::format("a pipeline, with all data in {}; it sends {} a step, not {}",
                         pipeline->route[0].device, formatBytes(bytes),
                         formatBytes(plan.wireBytesPerStep())),
       .secondsPerStep = pipeline->secondsPerStep,
       .drawback =
           pipeline->secondsPerStep < plan.secondsPerStep ? "the job sets the strategy" : "",
       .wireBytesPerStep = bytes});
}

} // namespace neb
