#include "passes/Passes.h"
#include "passes/analysis/Provenance.h"
#include "passes/analysis/Trust.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/TypeSwitch.h>

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_VERIFYPLACEMENTPASS
#include "passes/Passes.h.inc"

namespace {

class GraphVerifier {
public:
  GraphVerifier(GraphOp graph, const SymbolTable &symbols, DenseMap<Attribute, StringRef> &adders)
      : graph(graph), symbols(symbols), provenance(graph, symbols), adders(adders) {}

  LogicalResult run() {
    for (Operation &op : *graph.getBody()) {
      LogicalResult result =
          llvm::TypeSwitch<Operation *, LogicalResult>(&op)
              .Case<InputOp, StageOp, TransferOp>([&](auto known) { return verify(known); })
              .Case([](OutputOp) { return success(); })
              .Default([](Operation *other) { return other->emitOpError("is outside a stage"); });
      if (failed(result))
        return failure();
    }
    return success();
  }

private:
  LogicalResult verify(InputOp input) {
    if (!input.getDevice())
      return input.emitOpError("is on no device");
    std::optional<StringRef> owner = input.getOwnerName();
    bool isOwned = owner ? owner == input.getDevice()
                         : device(*input.getDevice()).getAccess() == DataAccess::Owner;
    if (input.getRole() != InputRole::Setting && !isOwned)
      return input.emitOpError() << "is in " << input.getDeviceAttr()
                                 << ", which does not own the data";
    holders[input] = *input.getDevice();
    return success();
  }

  LogicalResult verify(StageOp stage) {
    if (failed(verifyHolders(stage, stage.getDevice())))
      return failure();
    for (Value result : stage.getResults())
      holders[result] = stage.getDevice();

    for (Operation &op : *stage.getBody()) {
      FlatSymbolRefAttr name = accessedVariable(&op);
      if (!name)
        continue;
      auto variable = symbols.lookup<VariableOp>(name.getValue());
      if (variable.getKind() != VariableKind::Buffer && variable.getDevice() != stage.getDevice())
        return op.emitOpError() << "is in @" << stage.getDevice() << ", but " << name << " is not";
      bool isStored = variable.holdsParameter() || variable.describesData() ||
                      variable.getKind() == VariableKind::Buffer;
      if (!graph.runsOnce() && (isa<WriteOp>(op) || (isa<ReadOp>(op) && !isStored)))
        return op.emitOpError() << "of " << name << " belongs in the update";
      if (graph.getDelay() > 0 && !stage.getYields() && !isa<ReadOp>(op))
        return op.emitOpError() << "changes " << name << " before its graph's delay is over";
      if (!isa<AccumulateOp>(op))
        continue;
      StringRef adder = adders.try_emplace(name, stage.getName()).first->second;
      if (adder != stage.getName())
        return op.emitOpError() << "adds to " << name << " as stage \"" << adder
                                << "\" does, so the sum would depend on timing";
    }
    return success();
  }

  LogicalResult verify(TransferOp transfer) {
    if (failed(verifyHolders(transfer, transfer.getSource())))
      return failure();
    holders[transfer] = transfer.getTarget();
    if (!transfer.getInput().getDefiningOp<StageOp>())
      return transfer.emitOpError("must send a stage's result");
    if (!findLink(graph->getParentOfType<ModuleOp>(), transfer.getSource(), transfer.getTarget()))
      return transfer.emitOpError() << "has no link from " << transfer.getSourceAttr() << " to "
                                    << transfer.getTargetAttr();

    for (InputOp input : provenance[transfer].rawInputs())
      if (!input.mayBeOn(device(transfer.getTarget())))
        return emitError(transfer.getLoc())
               << "data from \"" << input.getName() << "\" would reach cloud \""
               << device(transfer.getTarget()).getCloudName()
               << "\" without passing through a weight; add that cloud to share_with to allow it";
    // Data may be summed into a variable, which this analysis does not follow. So from the update,
    // where such sums are read, only a step's totals may leave. An exchange needs the data's trust.
    if (graph.runsOnce() && sizeOf(transfer) != 1 && !device(transfer.getTarget()).mayHoldData() &&
        !findOp<ExchangeOp>(graph.getParentOp()))
      return transfer.emitOpError("in an update may send only single numbers");
    return success();
  }

  LogicalResult verifyHolders(Operation *op, StringRef expected) {
    for (Value operand : op->getOperands())
      if (holders[operand] != expected)
        return op->emitOpError() << "is in @" << expected << ", but its operand is in @"
                                 << holders[operand] << "; only a transfer changes device";
    return success();
  }

  DeviceOp device(StringRef name) { return symbols.lookup<DeviceOp>(name); }

  GraphOp graph;
  const SymbolTable &symbols;
  Provenance provenance;
  DenseMap<Attribute, StringRef> &adders;
  DenseMap<Value, StringRef> holders;
};

LogicalResult verifyTrust(ModuleOp module) {
  if (auto data = findOp<DataSetOp>(module); !data || data.getRehearsal())
    return success();
  std::vector<std::string> missing = describeMissingTrust(module, findExposures(module));
  // Each message names its own place in the job.
  return missing.empty()
             ? success()
             : emitError(UnknownLoc::get(module.getContext()), llvm::join(missing, "\n"));
}

struct VerifyPlacement : impl::VerifyPlacementPassBase<VerifyPlacement> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    DenseMap<Attribute, StringRef> adders;
    bool isSound = getOperation().getOps<ModuleOp>().empty();
    if (!isSound)
      emitError(getOperation().getLoc(), "the parts are not linked; run neb-link-parts first");
    for (GraphOp graph : getOperation().getOps<GraphOp>())
      isSound &= succeeded(GraphVerifier(graph, symbols, adders).run());
    if (!isSound || failed(verifyTrust(getOperation())))
      signalPassFailure();
    markAllAnalysesPreserved();
  }
};

} // namespace
} // namespace neb
