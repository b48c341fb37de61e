#include "bundle/CloudProgram.h"

#include "passes/Cost.h"
#include "passes/precision/Attributes.h"
#include "runtime/format/BundleFile.h"

using namespace mlir;

namespace neb::bundle {
namespace {

/// Whether `cloud` has a part in `op`, which is directly inside a graph.
bool involves(Operation *op, StringRef cloud) {
  return llvm::TypeSwitch<Operation *, bool>(op)
      .Case([&](StageOp stage) { return stage.getCloud() == cloud; })
      .Case([&](TransferOp move) { return move.getSource() == cloud || move.getTarget() == cloud; })
      .Case([&](OutputOp output) { return cloudOf(output.getValue()) == cloud; })
      .Case([&](InputOp input) {
        return llvm::any_of(input->getUsers(), [&](Operation *user) {
          return isa<StageOp>(user) && involves(user, cloud);
        });
      })
      .Default(false);
}

proto::Variable::Kind kindOf(VariableOp variable) {
  switch (variable.getKind()) {
  case VariableKind::Weight:
    return proto::Variable::WEIGHT;
  case VariableKind::State:
    return variable->hasAttr(kRoundedAttr) ? proto::Variable::ROUNDED_WEIGHT
                                           : proto::Variable::OPTIMIZER_STATE;
  case VariableKind::Accumulator:
    return proto::Variable::ACCUMULATOR;
  case VariableKind::Frozen:
  case VariableKind::Buffer:
    break;
  }
  return proto::Variable::BUFFER;
}

proto::Graph::Kind kindOf(GraphOp graph) {
  if (graph.getMode() == GraphMode::Train)
    return proto::Graph::TRAIN;
  return graph.getMode() == GraphMode::Update ? proto::Graph::UPDATE : proto::Graph::EVAL;
}

/// The positions by which a bundle refers to things.
struct Indices {
  llvm::StringMap<uint32_t> clouds;
  llvm::StringMap<uint32_t> variables;
  DenseMap<Operation *, uint32_t> entries;
};

class GraphDescriber {
public:
  GraphDescriber(const Indices &indices, StringRef cloud, proto::Graph &result)
      : indices(indices), cloud(cloud), result(result) {}

  void describe(GraphOp graph) {
    result.set_kind(kindOf(graph));
    result.set_rows(graph.getRows());
    result.set_first_step(graph.getFirstStep());
    if (DictionaryAttr lengths = graph.getLengthsAttr())
      for (NamedAttribute axis : lengths)
        (*result.mutable_axis_sizes())[axis.getName().str()] =
            cast<IntegerAttr>(axis.getValue()).getInt();
    for (Operation &op : *graph.getBody()) {
      if (involves(&op, cloud))
        llvm::TypeSwitch<Operation *>(&op).Case<InputOp, StageOp, TransferOp, OutputOp>(
            [&](auto part) { add(part); });
      // Every cloud counts every transfer, so both ends arrive at the same id.
      transferId += isa<TransferOp>(op);
    }
  }

private:
  uint32_t indexOf(Value value) {
    auto [entry, isNew] = values.try_emplace(value, values.size());
    if (isNew)
      *result.add_values() = toProto(specOf(value.getType()));
    return entry->second;
  }

  void add(InputOp op) {
    proto::Input &input = *result.add_inputs();
    input.set_name(op.getName().str());
    input.set_value(indexOf(op));
    if (op.getLimit())
      input.set_limit(*op.getLimit());
  }

  void add(OutputOp op) {
    proto::Output &output = *result.add_outputs();
    output.set_name(op.getName().str());
    output.set_value(indexOf(op.getValue()));
  }

  void add(StageOp op) {
    proto::Stage &stage = *result.add_stages();
    stage.set_name(op.getName().str());
    stage.set_phase(stringifyEnum(op.getPhase()).str());
    stage.set_priority(static_cast<int32_t>(op.getPriority()));
    stage.set_predicted_seconds(estimateSeconds(op));
    stage.set_yields(op.getYields());
    stage.set_entry(indices.entries.at(op));
    for (Value operand : op.getInputs())
      stage.add_operands(indexOf(operand));
    for (Value value : op.getResults())
      stage.add_results(indexOf(value));
    for (FlatSymbolRefAttr variable : op.getVariables())
      stage.add_variables(indices.variables.at(variable.getValue()));
  }

  void add(TransferOp op) {
    bool sends = op.getSource() == cloud;
    proto::Transfer &transfer = sends ? *result.add_sends() : *result.add_receives();
    transfer.set_id(transferId);
    transfer.set_value(indexOf(sends ? op.getInput() : op.getResult()));
    transfer.set_peer(indices.clouds.at(sends ? op.getTarget() : op.getSource()));
  }

  const Indices &indices;
  StringRef cloud;
  proto::Graph &result;
  DenseMap<Value, uint32_t> values;
  uint32_t transferId = 0;
};

void cloneOwnPart(GraphOp graph, StringRef cloud, OpBuilder &ops) {
  auto inside = OpBuilder::atBlockEnd(&ops.cloneWithoutRegions(graph).getRegion().emplaceBlock());
  IRMapping mapping;
  for (Operation &op : *graph.getBody()) {
    if (!involves(&op, cloud))
      continue;
    for (Value operand : op.getOperands())
      if (!mapping.contains(operand))
        mapping.map(operand, UnrealizedConversionCastOp::create(inside, op.getLoc(),
                                                                operand.getType(), ValueRange())
                                 .getResult(0));
    inside.clone(op, mapping);
  }
}

} // namespace

StringRef cloudOf(Value value) {
  if (auto stage = value.getDefiningOp<StageOp>())
    return stage.getCloud();
  auto transfer = value.getDefiningOp<TransferOp>();
  return transfer ? transfer.getTarget() : StringRef();
}

CloudProgram::CloudProgram(ModuleOp module, StringRef cloud) : module(module), cloud(cloud) {
  DenseSet<StringRef> used;
  for (GraphOp graph : module.getOps<GraphOp>()) {
    for (StageOp stage : graph.getOps<StageOp>()) {
      if (stage.getCloud() != cloud)
        continue;
      ownStages.push_back(stage);
      for (FlatSymbolRefAttr variable : stage.getVariables())
        used.insert(variable.getValue());
    }
  }
  for (VariableOp variable : module.getOps<VariableOp>())
    if (used.contains(variable.getName()))
      ownVariables.push_back(variable);
}

void CloudProgram::describe(proto::Bundle &bundle) const {
  ModuleOp whole = module;
  Indices indices;
  for (auto [index, entry] : llvm::enumerate(bundle.clouds()))
    indices.clouds[entry.name()] = index;
  for (auto [index, stage] : llvm::enumerate(ownStages))
    indices.entries[stage] = index;
  for (VariableOp op : ownVariables) {
    indices.variables[op.getName()] = bundle.variables_size();
    proto::Variable &variable = *bundle.add_variables();
    variable.set_name(op.getName().str());
    variable.set_kind(kindOf(op));
    if (variable.kind() == proto::Variable::ROUNDED_WEIGHT)
      variable.set_of(op.getOfAttr().str());
    *variable.mutable_type() = toProto(specOf(op.getType()));
  }
  for (GraphOp graph : whole.getOps<GraphOp>())
    GraphDescriber(indices, cloud, *bundle.add_graphs()).describe(graph);
  bundle.set_in_flight(*whole.lookupSymbol<CloudOp>(cloud).getInFlight());
}

void CloudProgram::print(raw_ostream &stream) const {
  ModuleOp whole = module;
  OwningOpRef<ModuleOp> part = ModuleOp::create(whole.getLoc());
  auto ops = OpBuilder::atBlockEnd(part->getBody());
  DenseSet<Operation *> variables(ownVariables.begin(), ownVariables.end());
  // The route is left out because its cuts name other clouds' weights.
  for (Operation &op : *whole.getBody()) {
    if (auto graph = dyn_cast<GraphOp>(op))
      cloneOwnPart(graph, cloud, ops);
    else if (!isa<VariableOp, RouteOp>(op) || variables.contains(&op))
      ops.clone(op);
  }
  part->print(stream, OpPrintingFlags().assumeVerified());
}

} // namespace neb::bundle
