#include "passes/schedule/Footprint.h"

#include "ir/Widening.h"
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
  return isa<MatmulOp, RoutedMatmulOp, RoutedOuterOp, AttentionOp, AttentionGradOp, GatedDeltaOp,
             GatedDeltaGradOp, ScatterOp, SvdOp>(op);
}

/// Views take none, and a gradient is added to its accumulator as it is made.
bool mayTakeRoom(Value value) {
  Operation *op = value.getDefiningOp();
  if (!standsAlone(op))
    return !isa<ReadOp, ConstantOp, IotaOp, PadOp, InputOp, TransferOp>(op) &&
           !isWidenedInProducts(op);
  auto isTerm = [](Operation *user) {
    auto sum = dyn_cast<BinaryOp>(user);
    return isView(user) || (sum && sum.getKind() == BinaryKind::Add);
  };
  while (value.hasOneUse() && isTerm(*value.user_begin()))
    value = value.user_begin()->getResult(0);
  return llvm::none_of(value.getUsers(), llvm::IsaPred<AccumulateOp>);
}

/// A product that is only read rounded, perhaps after a sum, writes that rounding itself.
double heldBytes(Value value, const Traits &traits) {
  Value last = value;
  auto passesOn = [](Operation *user) {
    auto sum = dyn_cast<BinaryOp>(user);
    return sum && sum.getKind() == BinaryKind::Add &&
           llvm::any_of(user->getOperands(), [](Value it) { return it.getDefiningOp<MatmulOp>(); });
  };
  while (last.hasOneUse() && passesOn(*last.user_begin()))
    last = last.user_begin()->getResult(0);
  bool isRounded = traits.roundsResults && value.getDefiningOp<MatmulOp>() && last.hasOneUse() &&
                   isRounding(*last.user_begin());
  return bytesOf(value) / (isRounded ? 2.0 : 1.0);
}

/// What the backend takes for itself while it runs `op`.
double workspaceBytes(Operation *op, const Traits &traits) {
  if (auto product = dyn_cast<MatmulOp>(op);
      product && isWidenedInProducts(product.getRhs().getDefiningOp()))
    return std::min(traits.mostWidenedBytes, bytesOf(product.getRhs()) / 2.0);
  // The chunks' squares and states, as a multiple of the values.
  if (isa<GatedDeltaOp, GatedDeltaGradOp>(op))
    return (isa<GatedDeltaOp>(op) ? 10.0 : 18.0) * bytesOf(op->getOperand(2));
  auto gradient = dyn_cast<AttentionGradOp>(op);
  if (!gradient || !gradient.getOutput())
    return 0;
  double scores =
      llvm::product_of(shapeOf(gradient.getQuery()).drop_back()) * shapeOf(gradient.getKey())[2];
  return std::min(traits.mostScoreBytes, 2 * scores) + 2.0 * bytesOf(gradient.getQuery());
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

/// What `stage` brings to its device: its results, and what it is the first to take from outside.
/// A tensor that waits on a device between two stages takes room for each micro-batch in flight.
/// Any other is there only while its one stage runs.
Footprint countTensors(StageOp stage, const SymbolTable &symbols) {
  auto isCopy = [&](Operation *op) {
    auto cloudOf = [&](StringRef name) { return symbols.lookup<DeviceOp>(name).getCloudName(); };
    auto transfer = dyn_cast<TransferOp>(op);
    return transfer && cloudOf(transfer.getSource()) == cloudOf(transfer.getTarget());
  };
  Footprint tensors;
  bool runsAlone = stage.getParentOp().runsOnce();
  auto add = [&](Value value, bool waits) {
    (waits && !runsAlone ? tensors.bytesPerMicroBatch : tensors.fixedBytes) += bytesOf(value);
  };
  for (Value operand : stage.getInputs()) {
    auto readers = llvm::make_filter_range(operand.getUsers(), llvm::IsaPred<StageOp>);
    if (!operand.getDefiningOp<StageOp>() &&
        llvm::none_of(readers, [&](Operation *other) { return other->isBeforeInBlock(stage); }))
      add(operand, !llvm::hasSingleElement(readers) || isCopy(operand.getDefiningOp()));
  }
  for (Value result : stage.getResults())
    add(result, llvm::any_of(result.getUsers(),
                             [&](Operation *op) { return isa<StageOp>(op) || isCopy(op); }));
  return tensors;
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
  return isa<ReadOp>(op) || isView(op) || widensWeight(op) || !provenance[op->getResult(0)].learned;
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
  // The ops between two that stand alone fuse, so only what outlives its own run of them is stored.
  DenseMap<Operation *, int> runs;
  for (int run = 0; Operation *op : ops) {
    runs[op] = run + standsAlone(op);
    run += 2 * standsAlone(op);
  }
  DenseSet<Value> alive, elsewhere;
  double bytes = 0;
  for (Operation *op : ops)
    bytes = std::max(bytes, traits.reservedBytes + workspaceBytes(op, traits));
  auto release = [&](Operation *op) {
    for (Value result : op->getResults())
      bytes -= alive.erase(result) ? heldBytes(result, traits) : 0;
  };
  for (Operation *op : llvm::reverse(ops)) {
    if (isView(op))
      continue;
    // A fused result takes the place of an operand that dies, be that among the stage's results.
    bool isInPlace = !standsAlone(op) && op->getNumResults() == 1;
    bool lendsPlace =
        isInPlace && (isHandedOn(op->getResult(0)) || elsewhere.contains(op->getResult(0)));
    if (isInPlace)
      release(op);
    for (Value operand : op->getOperands()) {
      Value value = viewedValue(operand);
      auto source = runs.find(value.getDefiningOp());
      if (source == runs.end() || isHandedOn(value) || !mayTakeRoom(value) ||
          alive.contains(value) || elsewhere.contains(value))
        continue;
      if (lendsPlace && bytesOf(value) == bytesOf(op->getResult(0))) {
        elsewhere.insert(value);
        lendsPlace = false;
      } else if (source->second != runs[op]) {
        alive.insert(value);
        bytes += heldBytes(value, traits);
      }
    }
    visit(op, bytes + kWorkingScores * lastingBytes(op, traits));
    release(op);
  }
}

llvm::StringMap<Footprint> measureFootprints(ModuleOp module) {
  SymbolTable symbols(module);
  llvm::StringMap<Footprint> footprints;

  DenseSet<std::pair<Attribute, Operation *>> counted;
  // Stages of one name share their memory, whichever bucket runs.
  std::map<std::tuple<StringRef, GraphMode, StringRef>, Footprint> tensors;
  for (GraphOp graph : module.getOps<GraphOp>())
    for (StageOp stage : graph.getOps<StageOp>()) {
      auto device = symbols.lookup<DeviceOp>(stage.getDevice());
      Footprint own = countTensors(stage, symbols),
                &most = tensors[{device.getName(), graph.getMode(), stage.getName()}];
      most = {std::max(most.fixedBytes, own.fixedBytes),
              std::max(most.bytesPerMicroBatch, own.bytesPerMicroBatch)};
      double &working = footprints[device.getName()].workingBytes;
      working = std::max(working, workingBytes(stage, traitsOf(device)));
      for (FlatSymbolRefAttr name : stage.getVariables()) {
        auto variable = symbols.lookup<VariableOp>(name.getValue());
        variable = symbols.lookup<VariableOp>(variable.getSliceOf().value_or(name.getValue()));
        if (counted.insert({stage.getDeviceAttr(), variable}).second)
          footprints[device.getName()].fixedBytes += residentBytes(variable, device);
      }
    }
  for (const auto &[key, own] : tensors)
    footprints[std::get<0>(key)] += own;
  for (auto &[device, footprint] : footprints)
    footprint.fixedBytes += footprint.workingBytes;
  return footprints;
}

} // namespace neb
