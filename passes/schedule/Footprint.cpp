#include "passes/schedule/Footprint.h"

#include "passes/Cost.h"
#include "passes/Passes.h"

using namespace mlir;

namespace neb {
namespace {

/// A backend that holds attention's scores has a mask of their size for each attention, and this
/// many while one runs.
constexpr double kWorkingScores = 4;

/// Whether a backend runs `op` by itself, from operands in memory.
bool standsAlone(Operation *op) {
  return isa<MatmulOp, AttentionOp, AttentionGradOp, ScatterOp, SvdOp>(op);
}

/// Views take none, other ops fuse into their only user where they can, and a gradient is added to
/// its accumulator as it is made.
bool takesRoom(Value value) {
  Operation *op = value.getDefiningOp();
  if (isView(op) || isa<ReadOp, ConstantOp, IotaOp, PadOp, InputOp, TransferOp>(op))
    return false;
  if (standsAlone(op))
    return !isWeightSized(value);
  while (value.hasOneUse() && isView(*value.user_begin()))
    value = value.user_begin()->getResult(0);
  return !value.hasOneUse() || standsAlone(*value.user_begin());
}

double workingBytes(StageOp stage, const Traits &traits) {
  DenseSet<Value> results;
  for (Value result : stage.getBody()->back().getOperands())
    results.insert(viewedValue(result));
  double most = 0, lasting = 0;
  walkWorkingBytes(
      llvm::to_vector(llvm::make_pointer_range(*stage.getBody())), traits,
      [&](Value value) { return results.contains(value); },
      [&](Operation *op, double bytes) {
        most = std::max(most, bytes);
        lasting += lastingBytes(op, traits);
      });
  return most + lasting;
}

/// The bytes that each stage of `graph` brings to its device: its results, and what it is the first
/// to take from outside.
void countTensors(GraphOp graph, function_ref<void(StageOp, double)> visit) {
  DenseSet<Value> taken;
  for (StageOp stage : graph.getOps<StageOp>()) {
    double bytes = 0;
    for (Value operand : stage.getInputs())
      bytes +=
          !operand.getDefiningOp<StageOp>() && taken.insert(operand).second ? bytesOf(operand) : 0;
    for (Value result : stage.getResults())
      bytes += bytesOf(result);
    visit(stage, bytes);
  }
}

} // namespace

double residentBytes(VariableOp variable, DeviceOp device) {
  if (variable.getSliceOf())
    return 0;
  double bytes = specOf(variable.getType()).bytes();
  return variable.getSharding() == Sharding::Sliced ? bytes / device.getReplicas() : bytes;
}

bool isRepeatedInStages(Operation *op, const Provenance &provenance) {
  if (op->getNumResults() == 0 || isa<InputOp, TransferOp, MatmulOp, SvdOp>(op) ||
      isKeptTranspose(op))
    return false;
  return isa<ReadOp>(op) || isView(op) || !provenance[op->getResult(0)].learned;
}

double lastingBytes(Operation *op, const Traits &traits) {
  if (!traits.holdsScores || !isa<AttentionOp, AttentionGradOp>(op))
    return 0;
  return llvm::TypeSwitch<Operation *, double>(op).Case<AttentionOp, AttentionGradOp>(
      [](auto attention) {
        return sizeof(float) * shapeOf(attention.getKey())[2] *
               llvm::product_of(shapeOf(attention.getQuery()).drop_back());
      });
}

void walkWorkingBytes(ArrayRef<Operation *> ops, const Traits &traits,
                      function_ref<bool(Value)> isHandedOn,
                      function_ref<void(Operation *, double)> visit) {
  DenseSet<Operation *> own(llvm::from_range, ops);
  DenseSet<Value> alive;
  double bytes = 0;
  for (Operation *op : llvm::reverse(ops)) {
    for (Value operand : op->getOperands())
      if (Value value = viewedValue(operand); own.contains(value.getDefiningOp()) &&
                                              !isHandedOn(value) && takesRoom(value) &&
                                              alive.insert(value).second)
        bytes += bytesOf(value);
    visit(op, bytes + kWorkingScores * lastingBytes(op, traits));
    for (Value result : op->getResults())
      bytes -= alive.erase(result) ? bytesOf(result) : 0;
  }
}

llvm::StringMap<Footprint> measureFootprints(ModuleOp module) {
  SymbolTable symbols(module);
  llvm::StringMap<Footprint> footprints;
  llvm::StringMap<double> working;
  DenseSet<std::pair<Attribute, Operation *>> counted;
  // Stages of one name share their memory, whichever bucket runs.
  std::map<std::tuple<StringRef, GraphMode, StringRef>, double> tensors;
  for (GraphOp graph : module.getOps<GraphOp>())
    countTensors(graph, [&](StageOp stage, double bytes) {
      auto device = symbols.lookup<DeviceOp>(stage.getDevice());
      double &most = tensors[{device.getName(), graph.getMode(), stage.getName()}];
      most = std::max(most, bytes);
      working[device.getName()] =
          std::max(working[device.getName()], workingBytes(stage, traitsOf(device)));
      for (FlatSymbolRefAttr name : stage.getVariables()) {
        auto variable = symbols.lookup<VariableOp>(name.getValue());
        variable = symbols.lookup<VariableOp>(variable.getSliceOf().value_or(name.getValue()));
        if (counted.insert({stage.getDeviceAttr(), variable}).second)
          footprints[device.getName()].fixedBytes += residentBytes(variable, device);
      }
    });
  for (const auto &[key, bytes] : tensors) {
    auto [device, mode, stage] = key;
    (mode == GraphMode::Update ? footprints[device].fixedBytes
                               : footprints[device].bytesPerMicroBatch) += bytes;
  }
  for (const auto &[device, bytes] : working)
    footprints[device].fixedBytes += bytes;
  return footprints;
}

} // namespace neb
