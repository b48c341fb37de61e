#include "bundle/CloudProgram.h"

#include "runtime/format/BundleFile.h"

using namespace mlir;

namespace neb::bundle {
namespace {

/// Whether one of `devices` has a part in `op`, which is directly inside a graph.
bool involves(Operation *op, ArrayRef<StringRef> devices) {
  auto isOwn = [&](StringRef device) { return llvm::is_contained(devices, device); };
  return llvm::TypeSwitch<Operation *, bool>(op)
      .Case([&](StageOp stage) { return isOwn(stage.getDevice()); })
      .Case([&](TransferOp move) { return isOwn(move.getSource()) || isOwn(move.getTarget()); })
      .Case([&](OutputOp output) { return isOwn(deviceOf(output.getValue())); })
      .Case([&](InputOp input) {
        return llvm::any_of(input->getUsers(), [&](Operation *user) {
          return isa<StageOp>(user) && involves(user, devices);
        });
      })
      .Default(false);
}

/// The variable that holds the memory: a slice has none of its own.
VariableOp wholeOf(const SymbolTable &symbols, FlatSymbolRefAttr name) {
  auto variable = symbols.lookup<VariableOp>(name.getAttr());
  auto whole = variable.getSliceOfAttr();
  return whole ? symbols.lookup<VariableOp>(whole.getAttr()) : variable;
}

proto::Variable::Kind kindOf(VariableOp variable) {
  switch (variable.getKind()) {
  case VariableKind::Weight:
    return proto::Variable::WEIGHT;
  case VariableKind::State:
    return variable.holdsParameter() ? proto::Variable::ROUNDED_WEIGHT
                                     : proto::Variable::OPTIMIZER_STATE;
  case VariableKind::Accumulator:
    return proto::Variable::ACCUMULATOR;
  case VariableKind::Table:
    return proto::Variable::TABLE;
  case VariableKind::Frozen:
  case VariableKind::Buffer:
    break;
  }
  return proto::Variable::BUFFER;
}

proto::Graph::Kind kindOf(GraphOp graph) {
  if (graph.runsOnce())
    return proto::Graph::UPDATE;
  bool takesTrainingRows = graph.getMode() == GraphMode::Train ||
                           graph.getSurvey() == SurveyKind::Step ||
                           graph.getSurvey() == SurveyKind::TrainAtStart;
  return takesTrainingRows ? proto::Graph::TRAIN : proto::Graph::EVAL;
}

void describeVariable(VariableOp op, size_t device, proto::Variable &variable) {
  variable.set_name(op.getKey().str());
  variable.set_kind(kindOf(op));
  variable.set_device(device);
  variable.set_is_dispensable(op.getDispensable());
  variable.set_model(op.getScope().str());
  if (op.getKind() == VariableKind::State)
    variable.set_of(op.getOf().value_or("").str());
  if (FactorAttr factor = op.getFactorAttr()) {
    variable.set_role(stringifyEnum(factor.getRole()).str());
    variable.set_of(factor.getOf().str());
  }
  *variable.mutable_type() = toProto(specOf(op.getType()));
}

/// The positions by which a bundle refers to things.
struct Indices {
  uint32_t deviceOf(StringRef name) const { return llvm::find(devices, name) - devices.begin(); }

  const SymbolTable &symbols;
  ArrayRef<StringRef> devices;
  llvm::StringMap<uint32_t> clouds; ///< By the name of any of their devices.
  DenseMap<std::pair<Operation *, uint32_t>, uint32_t> variables{}; ///< By op and device.
  DenseMap<Operation *, uint32_t> entries{};
};

class GraphDescriber {
public:
  GraphDescriber(const Indices &indices, proto::Graph &result) : indices(indices), result(result) {}

  void describe(GraphOp graph) {
    result.set_kind(kindOf(graph));
    if (std::optional<SurveyKind> survey = graph.getSurvey())
      result.set_survey(static_cast<proto::Survey>(llvm::to_underlying(*survey) + 1));
    result.set_rows(graph.getRows());
    result.set_first_step(graph.getFirstStep());
    // Without a last step, a bundle's update would run in its first step alone.
    bool isOpen = graph.getMode() == GraphMode::Update && graph.getFirstStep() > 0;
    result.set_last_step(graph.getLastStep().value_or(isOpen ? INT64_MAX : 0));
    result.set_data(graph.getData());
    result.set_period(graph.getPeriod());
    result.set_offset(graph.getOffset());
    result.set_delay(graph.getDelay());
    if (DictionaryAttr lengths = graph.getLengthsAttr())
      for (NamedAttribute axis : lengths)
        (*result.mutable_axis_sizes())[axis.getName().str()] =
            cast<IntegerAttr>(axis.getValue()).getInt();
    for (Operation &op : *graph.getBody()) {
      if (involves(&op, indices.devices))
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
    stage.set_predicted_seconds(op.getSeconds());
    stage.set_yields(op.getYields());
    stage.set_device(indices.deviceOf(op.getDevice()));
    stage.set_sliced(op.getSliced());
    stage.set_frozen(op.getFrozen());
    stage.set_entry(indices.entries.at(op));
    for (Value operand : op.getInputs())
      stage.add_operands(indexOf(operand));
    for (Value value : op.getResults())
      stage.add_results(indexOf(value));
    for (FlatSymbolRefAttr variable : op.getVariables())
      stage.add_variables(
          indices.variables.at({wholeOf(indices.symbols, variable), stage.device()}));
  }

  void add(TransferOp op) {
    bool sends = llvm::is_contained(indices.devices, op.getSource());
    if (sends && llvm::is_contained(indices.devices, op.getTarget()))
      return addCopy(op);
    proto::Transfer &transfer = sends ? *result.add_sends() : *result.add_receives();
    transfer.set_id(transferId);
    transfer.set_value(indexOf(sends ? op.getInput() : op.getResult()));
    transfer.set_peer(indices.clouds.at(sends ? op.getTarget() : op.getSource()));
    if (!op.getStandsInFor().empty())
      transfer.set_stands_in_for(indices.clouds.at(op.getStandsInFor()));
  }

  /// All that one stage hands to another device of its cloud is copied at once.
  void addCopy(TransferOp op) {
    auto source = op.getInput().getDefiningOp<StageOp>();
    proto::Stage *&copy = copies[{source, op.getTarget()}];
    if (!copy) {
      copy = result.add_stages();
      copy->set_name((source.getName() + ".to." + op.getTarget()).str());
      copy->set_phase("copy");
      copy->set_priority(-1);
      copy->set_yields(source.getYields());
      copy->set_device(indices.deviceOf(op.getTarget()));
      copy->set_copies_from(indices.deviceOf(op.getSource()));
    }
    copy->add_operands(indexOf(op.getInput()));
    copy->add_results(indexOf(op.getResult()));
  }

  const Indices &indices;
  proto::Graph &result;
  DenseMap<std::pair<Operation *, StringRef>, proto::Stage *> copies;
  DenseMap<Value, uint32_t> values;
  uint32_t transferId = 0;
};

void cloneOwnPart(GraphOp graph, ArrayRef<StringRef> devices, OpBuilder &ops) {
  auto inside = OpBuilder::atBlockEnd(&ops.cloneWithoutRegions(graph).getRegion().emplaceBlock());
  IRMapping mapping;
  for (Operation &op : *graph.getBody()) {
    if (!involves(&op, devices))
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

CloudProgram::CloudProgram(ModuleOp module, StringRef cloud) : module(module), symbols(module) {
  for (DeviceOp device : module.getOps<DeviceOp>())
    if (device.getCloudName() == cloud)
      devices.push_back(device.getName());
  ownStages.resize(devices.size());
  for (GraphOp graph : module.getOps<GraphOp>())
    for (StageOp stage : graph.getOps<StageOp>())
      if (const StringRef *device = llvm::find(devices, stage.getDevice()); device != devices.end())
        ownStages[device - devices.begin()].push_back(stage);
}

SmallVector<VariableOp> CloudProgram::variablesOf(ArrayRef<SmallVector<StageOp>> stages) const {
  DenseSet<Operation *> used;
  for (const SmallVector<StageOp> &ofDevice : stages)
    for (StageOp stage : ofDevice)
      for (FlatSymbolRefAttr variable : stage.getVariables())
        used.insert(wholeOf(symbols, variable));
  return llvm::filter_to_vector(ModuleOp(module).getOps<VariableOp>(),
                                [&](VariableOp variable) { return used.contains(variable); });
}

void CloudProgram::describe(proto::Bundle &bundle) const {
  ModuleOp whole = module;
  Indices indices{symbols, devices};
  for (DeviceOp device : whole.getOps<DeviceOp>())
    indices.clouds[device.getName()] =
        std::ranges::find(bundle.clouds(), device.getCloudName(), &proto::Cloud::name) -
        bundle.clouds().begin();
  llvm::StringMap<int64_t> sliceSizes;
  for (VariableOp slice : whole.getOps<VariableOp>())
    if (slice.getSliceOf())
      sliceSizes[*slice.getSliceOf()] = slice.getTensorType().getNumElements();
  for (auto [device, stages] : llvm::enumerate(ownStages)) {
    for (auto [index, stage] : llvm::enumerate(stages))
      indices.entries[stage] = index;
    for (VariableOp op : variablesOf(stages)) {
      indices.variables[{op, device}] = bundle.variables_size();
      proto::Variable &variable = *bundle.add_variables();
      describeVariable(op, device, variable);
      variable.set_slice_elements(sliceSizes.lookup(op.getName()));
    }
  }
  for (GraphOp graph : whole.getOps<GraphOp>())
    GraphDescriber(indices, *bundle.add_graphs()).describe(graph);

  auto first = symbols.lookup<DeviceOp>(devices[0]);
  bundle.set_speed(first.getSpeed());
  bundle.set_replicas(first.getReplicas());
  bundle.set_in_flight(*first.getInFlight());
  if (devices.size() > 1)
    for (StringRef device : devices)
      bundle.add_in_flight_by_device(*symbols.lookup<DeviceOp>(device).getInFlight());
}

void CloudProgram::print(raw_ostream &stream) const {
  ModuleOp whole = module;
  OwningOpRef<ModuleOp> part = ModuleOp::create(whole.getLoc());
  auto ops = OpBuilder::atBlockEnd(part->getBody());
  DenseSet<VariableOp> own(llvm::from_range, variables());
  // What only the compiler needs is left out. It names other clouds' weights, and the data's trust.
  for (Operation &op : *whole.getBody()) {
    if (auto graph = dyn_cast<GraphOp>(op))
      cloneOwnPart(graph, devices, ops);
    else if (isa<VariableOp>(op) ? own.contains(wholeOf(symbols, FlatSymbolRefAttr::get(&op)))
                                 : isa<DeviceOp, LinkOp, LossOp, OptimizerOp>(op))
      ops.clone(op);
  }
  part->print(stream, OpPrintingFlags().assumeVerified());
}

} // namespace neb::bundle
