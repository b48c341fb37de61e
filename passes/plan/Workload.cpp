#include "passes/plan/Workload.h"

#include "passes/Passes.h"
#include "passes/compress/Codecs.h"
#include "passes/schedule/Footprint.h"

using namespace mlir;

namespace neb::plan {
namespace {

/// A module with only `graph` and `device`, in which each node is a segment of its own. So the ops
/// that the passes add say whose they are.
OwningOpRef<ModuleOp> separateNodes(GraphOp graph, const Workload &workload, DeviceOp device) {
  const std::vector<Skeleton::Node> &nodes = workload.skeleton.nodes;
  OwningOpRef<ModuleOp> copy = ModuleOp::create(graph.getLoc());
  auto ops = OpBuilder::atBlockEnd(copy->getBody());
  cast<DeviceOp>(ops.clone(*device)).removeCloudAttr();
  auto name = FlatSymbolRefAttr::get(device);
  RouteOp::create(ops, graph.getLoc(), ops.getArrayAttr(SmallVector<Attribute>(nodes.size(), name)),
                  nullptr);
  for (Operation &op : *graph->getBlock()) {
    if (isa<OptimizerOp>(op))
      ops.clone(op);
    else if (isa<VariableOp>(op))
      cast<VariableOp>(ops.clone(op)).setDeviceAttr(name);
  }
  IRMapping mapping;
  Block &body = *cast<GraphOp>(ops.clone(*graph, mapping)).getBody();

  // What follows the head goes with it, since a head is cut into chunks together with its loss.
  DenseMap<Operation *, int64_t> owners;
  for (auto [index, node] : llvm::enumerate(nodes)) {
    bool followsHead = llvm::any_of(node.sources, [&](int source) {
      return owners[mapping.lookup(nodes[source].op)] == workload.head;
    });
    owners[mapping.lookup(node.op)] = followsHead ? *workload.head : index;
  }
  // What lies between nodes goes with its last user, whose gradient is built first.
  for (Operation &op : llvm::reverse(body)) {
    int64_t owner = owners.lookup(&op);
    setPlace(&op, {owner});
    for (Value operand : op.getOperands())
      owners.try_emplace(operand.getDefiningOp(), owner);
  }
  return copy;
}

/// A stage makes such a value just where it is used, so it reaches memory only as attention's bias.
bool isFleeting(Value value, const Provenance &provenance) {
  auto attends = [](Operation *user) {
    while (isView(user) && !user->use_empty())
      user = *user->user_begin();
    return isa<AttentionOp, AttentionGradOp>(user);
  };
  return isRepeatedInStages(value.getDefiningOp(), provenance) &&
         llvm::none_of(value.getUsers(), attends);
}

class Profiler {
public:
  Profiler(GraphOp graph, const Workload &workload, DeviceOp device)
      : workload(workload), traits(traitsOf(device)),
        module(separateNodes(graph, workload, device)), graph(findOp<GraphOp>(*module)) {
    profile.loads.resize(workload.skeleton.nodes.size());
    profile.points.resize(workload.skeleton.nodes.size());
  }

  FailureOr<Profile> run() {
    if (failed(lower(createChunkLogitsPass())) || failed(lower(createDifferentiatePass())) ||
        failed(lower(createSaveSoftmaxPass())))
      return failure();
    measurePoints();
    bool updates = findOp<OptimizerOp>(*module) && graph.findOutput(kTargetsOutput);
    if ((updates && failed(lower(createAddUpdatePass()))) ||
        failed(lower(createLowerPrecisionPass())))
      return failure();
    measureLoads();
    measureWeights();
    return std::move(profile);
  }

private:
  LogicalResult lower(std::unique_ptr<Pass> pass) {
    PassManager passes(graph.getContext());
    passes.enableVerifier(false);
    passes.addPass(std::move(pass));
    if (failed(passes.run(*module)))
      return failure();
    forward.clear();
    backward.clear();
    for (Operation &op : *graph.getBody())
      (placeOf(&op).phase == Phase::Forward ? forward : backward).push_back(&op);
    return success();
  }

  void measurePoints() {
    double before = 0;
    Provenance provenance(graph, SymbolTable(*module));
    profile.boundaryBytes = typicalBoundaryBytes(graph, provenance);
    walkForward(forward, backward, provenance,
                [&](Operation *op, ForwardPoint point, ArrayRef<Value>) {
                  ForwardPoint &own = profile.points[placeOf(op).segment];
                  own.aliveBytes = point.aliveBytes;
                  own.savedBytes += point.savedBytes - std::exchange(before, point.savedBytes);
                });
    std::vector<double> &peaks = profile.overhangs;
    peaks.resize(profile.points.size());
    walkWorkingBytes(
        llvm::to_vector(llvm::concat<Operation *>(forward, backward)), traits,
        [&](Value value) { return isFleeting(value, provenance); },
        [&](Operation *op, double bytes) {
          if (auto [node, phase] = placeOf(op); phase != Phase::Forward)
            peaks[node] = std::max(peaks[node], bytes);
        });
    for (double saved = 0; auto [point, peak] : llvm::zip(profile.points, peaks)) {
      saved += point.savedBytes;
      peak = std::max(0.0, peak - saved);
    }
  }

  void measureLoads() {
    Provenance provenance(graph, SymbolTable(*module));
    llvm::MapVector<Value, Profile::Shared> saved;
    DenseSet<Value> deferred;
    for (Operation &op : *graph.getBody()) {
      auto [node, phase] = placeOf(&op);
      Load &load = profile.loads[node];
      (phase == Phase::Forward
           ? load.forward
           : (phase == Phase::InputGradient ? load.inputGradient : load.weightGradient)) +=
          workOf(&op);
      load.inputBytes += isa<InputOp>(op) ? bytesOf(op.getResult(0)) : 0;
      load.lastingBytes += phase == Phase::Forward ? lastingBytes(&op, traits) : 0;
      for (Value value : op.getOperands()) {
        while (isView(value.getDefiningOp()) && !isKeptTranspose(value.getDefiningOp()))
          value = value.getDefiningOp()->getOperand(0);
        Place source = placeOf(value);
        if (source.phase >= phase || value.getDefiningOp<InputOp>() ||
            isRepeatedInStages(value.getDefiningOp(), provenance))
          continue;
        if (source.phase == Phase::Forward) {
          Profile::Shared &savers =
              saved.insert({value, {node, node, double(bytesOf(value))}}).first->second;
          savers = {std::min(savers.first, node), std::max(savers.last, node), savers.bytes};
        } else if (deferred.insert(value).second) {
          load.deferredBytes += bytesOf(value);
        }
      }
    }
    for (const Profile::Shared &savers : llvm::make_second_range(saved)) {
      profile.loads[savers.last].savedBytes += savers.bytes;
      if (savers.first != savers.last)
        profile.shared.push_back(savers);
    }
    for (ArrayRef<Operation *> stage : {ArrayRef(forward), ArrayRef(backward)})
      walkWorkingBytes(
          stage, traits,
          [&](Value value) { return saved.contains(value) || isFleeting(value, provenance); },
          [&](Operation *op, double bytes) {
            double &most = profile.loads[placeOf(op).segment].workingBytes;
            most = std::max(most, bytes);
          });
  }

  void measureWeights() {
    llvm::StringMap<Holdings> held;
    double trained = 0;
    for (VariableOp variable : module->getOps<VariableOp>()) {
      // A weight has an accumulator for each segment that uses it, which `Sketch` counts.
      if (variable.getKind() == VariableKind::Accumulator)
        continue;
      Holdings &holdings = held[variable.getOf().value_or(variable.getName())];
      (variable.getSharding() == Sharding::Sliced ? holdings.sliced : holdings.replicated) +=
          specOf(variable.getType()).bytes();
    }
    for (VariableOp weight : workload.order) {
      Holdings &holdings = profile.weights.emplace_back(held[weight.getName()]);
      holdings.bytes = specOf(weight.getType()).bytes();
      holdings.trained = weight.getKind() == VariableKind::Weight ? holdings.bytes : 0;
      holdings.replicated += holdings.trained * (1 + findOp<DeviceOp>(*module).getExchangeFactor());
      trained += holdings.trained;
    }
    for (GraphOp update : graphsOf(*module, GraphMode::Update))
      for (StageOp stage : update.getOps<StageOp>())
        for (Operation &op : *stage.getBody())
          (stage.getPhase() == Phase::Norm ? profile.norm : profile.update) +=
              workOf(&op).times(1 / std::max(1.0, trained));
  }

  const Workload &workload;
  Traits traits;
  OwningOpRef<ModuleOp> module;
  GraphOp graph;
  SmallVector<Operation *> forward, backward;
  Profile profile;
};

} // namespace

Load &Load::operator+=(const Load &other) {
  forward += other.forward;
  inputGradient += other.inputGradient;
  weightGradient += other.weightGradient;
  inputBytes += other.inputBytes;
  savedBytes += other.savedBytes;
  deferredBytes += other.deferredBytes;
  workingBytes = std::max(workingBytes, other.workingBytes);
  lastingBytes += other.lastingBytes;
  return *this;
}

Work Load::total(double scale) const {
  Work sum = forward;
  sum += inputGradient;
  sum += weightGradient;
  return sum.scaled(scale);
}

Holdings &Holdings::operator+=(const Holdings &other) {
  bytes += other.bytes;
  trained += other.trained;
  replicated += other.replicated;
  sliced += other.sliced;
  return *this;
}

Workload::Workload(GraphOp graph)
    : skeleton(graph, SymbolTable(graph->getParentOp()), order),
      evaluates(!graphsOf(graph.getParentOp(), GraphMode::Eval).empty()) {
  Provenance provenance(graph, SymbolTable(graph->getParentOp()));
  auto trains = [&](int weight) {
    return VariableOp(order[weight]).getKind() == VariableKind::Weight;
  };
  for (auto [index, node] : llvm::enumerate(skeleton.nodes)) {
    Value result = node.op->getNumResults() ? node.op->getResult(0) : Value();
    isActivation.push_back(result && bearsCompression(result, provenance));
    hasGradient.push_back(
        result && isFloat(result) &&
        (llvm::any_of(node.sources, [&](int source) { return hasGradient[source]; }) ||
         llvm::any_of(node.weights, trains)));
    if (isa<MatmulOp, RoutedMatmulOp>(node.op) && !node.weights.empty())
      head = index;
  }
}

FailureOr<std::unique_ptr<Workload>> Workload::of(GraphOp graph, const Topology &topology) {
  std::unique_ptr<Workload> workload(new Workload(graph));
  llvm::StringMap<size_t> measured;
  for (DeviceOp device : topology.devices) {
    auto [known, isNew] = measured.try_emplace(device.getBackend(), measured.size());
    workload->profileOfDevice.push_back(known->second);
    if (!isNew)
      continue;
    FailureOr<Profile> profile = Profiler(graph, *workload, device).run();
    if (failed(profile))
      return failure();
    workload->profiles.push_back(std::move(*profile));
  }
  return workload;
}

double Workload::wireBytes(int node, const Codec &codec) const {
  Value result = skeleton.nodes[node].op->getResult(0);
  if (auto input = result.getDefiningOp<InputOp>(); input && input.getRole() == InputRole::Mask)
    return sizeOf(result) / 8.0;
  return isActivation[node] ? estimateBytes(codec, result) : bytesOf(result);
}

} // namespace neb::plan
