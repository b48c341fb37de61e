#include "passes/plan/Workload.h"

#include "passes/Passes.h"
#include "passes/compress/Codecs.h"
#include "passes/schedule/Footprint.h"

using namespace mlir;

namespace neb::plan {
namespace {

int countStates(OptimizerOp optimizer) {
  if (!optimizer || optimizer.getKind() == OptimizerKind::AdamW)
    return 2;
  return optimizer.getMomentum() > 0 ? 1 : 0;
}

/// A copy of the module with only `graph`, in which each node is a segment of its own. So the
/// gradient ops that differentiation adds say whose they are, and no rule is known here.
OwningOpRef<ModuleOp> separateNodes(GraphOp graph, const Skeleton &skeleton) {
  OwningOpRef<ModuleOp> copy = ModuleOp::create(graph.getLoc());
  auto ops = OpBuilder::atBlockEnd(copy->getBody());
  for (VariableOp variable : graph->getParentOfType<ModuleOp>().getOps<VariableOp>())
    ops.clone(*variable);
  IRMapping mapping;
  Block &body = *cast<GraphOp>(ops.clone(*graph, mapping)).getBody();

  DenseMap<Operation *, int64_t> owners;
  for (auto [index, node] : llvm::enumerate(skeleton.nodes))
    owners[mapping.lookup(node.op)] = index;
  // What lies between nodes goes with its last user, whose gradient is built first.
  for (Operation &op : llvm::reverse(body)) {
    int64_t owner = owners.lookup(&op);
    setPlace(&op, {owner});
    for (Value operand : op.getOperands())
      owners.try_emplace(operand.getDefiningOp(), owner);
  }
  return copy;
}

} // namespace

Load &Load::operator+=(const Load &other) {
  forward += other.forward;
  inputGradient += other.inputGradient;
  weightGradient += other.weightGradient;
  savedBytes += other.savedBytes;
  deferredBytes += other.deferredBytes;
  largestBytes = std::max(largestBytes, other.largestBytes);
  return *this;
}

Work Load::total(double scale) const {
  Work sum = forward;
  sum += inputGradient;
  sum += weightGradient;
  return sum.scaled(scale);
}

Holdings &Holdings::operator+=(const Holdings &other) {
  trained += other.trained;
  frozen += other.frozen;
  return *this;
}

Workload::Workload(GraphOp graph) : skeleton(graph, SymbolTable(graph->getParentOp()), order) {
  auto module = graph->getParentOfType<ModuleOp>();
  optimizerStates = countStates(findOp<OptimizerOp>(module));
  auto precision = module->getAttrOfType<StringAttr>(kPrecisionAttr);
  isRounded = precision && precision == "bf16";
  for (VariableOp weight : order) {
    Holdings &holdings = weights.emplace_back();
    (weight.getKind() == VariableKind::Weight ? holdings.trained : holdings.frozen) =
        specOf(weight.getType()).bytes();
  }
  Provenance provenance(graph, SymbolTable(module));
  std::vector<double> sizes;
  for (auto [index, node] : llvm::enumerate(skeleton.nodes)) {
    Value result = node.op->getNumResults() ? node.op->getResult(0) : Value();
    isActivation.push_back(result && bearsCompression(result, provenance));
    if (isActivation.back() && !isView(node.op))
      sizes.push_back(bytesOf(result));
    hasGradient.push_back(
        result && isFloat(result) &&
        (llvm::any_of(node.sources, [&](int source) { return hasGradient[source]; }) ||
         llvm::any_of(node.weights, [&](int weight) { return weights[weight].trained > 0; })));
    if (isa<MatmulOp>(node.op) && !node.weights.empty())
      head = index;
  }
  boundaryBytes = typicalBytes(std::move(sizes));
}

FailureOr<std::unique_ptr<Workload>> Workload::of(GraphOp graph) {
  std::unique_ptr<Workload> workload(new Workload(graph));
  if (failed(workload->measure(graph)))
    return failure();
  return workload;
}

LogicalResult Workload::measure(GraphOp graph) {
  OwningOpRef<ModuleOp> module = separateNodes(graph, skeleton);
  PassManager passes(graph.getContext());
  passes.enableVerifier(false);
  passes.addPass(createDifferentiatePass());
  if (failed(passes.run(*module)))
    return failure();

  auto both = findOp<GraphOp>(*module);
  Provenance provenance(both, SymbolTable(*module));
  loads.resize(skeleton.nodes.size());
  DenseSet<Value> kept;
  for (Operation &op : *both.getBody()) {
    auto [node, phase] = placeOf(&op);
    Load &load = loads[node];
    Work &work = phase == Phase::Forward
                     ? load.forward
                     : (phase == Phase::InputGradient ? load.inputGradient : load.weightGradient);
    work += workOf(&op);
    for (Value operand : op.getOperands()) {
      Value value = viewedValue(operand);
      Place source = placeOf(value);
      if (!provenance[value].learned || !provenance[value].data)
        continue;
      if (source.phase == Phase::Forward)
        loads[source.segment].largestBytes = bytesOf(value);
      if (source.phase < phase && kept.insert(value).second)
        (source.phase == Phase::Forward ? load.savedBytes : load.deferredBytes) += bytesOf(value);
    }
  }
  return success();
}

double Workload::wireBytes(int node, const Codec &codec) const {
  Value result = skeleton.nodes[node].op->getResult(0);
  if (auto input = result.getDefiningOp<InputOp>(); input && input.getRole() == InputRole::Mask)
    return sizeOf(result) / 8.0;
  return isActivation[node] ? estimateBytes(codec, result) : bytesOf(result);
}

double Workload::storedBytes(const Holdings &holdings, int64_t replicas) const {
  double weightBytes = holdings.frozen + holdings.trained;
  return weightBytes * (isRounded ? 1.5 : 1) +
         holdings.trained * (1 + static_cast<double>(optimizerStates) / replicas);
}

Work Workload::updateWork(const Holdings &holdings) const {
  return {.weightBytes = holdings.trained * (2 + optimizerStates)};
}

} // namespace neb::plan
