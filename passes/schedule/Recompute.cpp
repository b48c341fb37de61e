#include "passes/Cost.h"
#include "passes/Passes.h"
#include "passes/Placement.h"
#include "passes/schedule/Checkpoints.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_RECOMPUTEPASS
#include "passes/Passes.h.inc"

namespace {

/// Makes one segment's backward pass compute its activations again from a few that it keeps.
class Recomputer {
public:
  Recomputer(Block &body, const Provenance &provenance, int64_t segment)
      : provenance(provenance), segment(segment) {
    for (Operation &op : body)
      if (Place place = placeOf(&op); place.segment == segment && !isa<TransferOp, InputOp>(op))
        (place.phase == Phase::Forward ? forward : backward).push_back(&op);
  }

  void run(double boundaryBytes, int64_t inFlight) {
    std::vector<ForwardPoint> points;
    std::vector<SmallVector<Value>> alive;
    walkForward(forward, backward, provenance,
                [&](Operation *, ForwardPoint point, ArrayRef<Value> values) {
                  points.push_back(point);
                  alive.emplace_back(values);
                });
    for (size_t end : chooseCheckpoints(points, boundaryBytes, inFlight))
      checkpoints.insert_range(alive[end]);
    keepInputOfHead();
    // Each op comes just before its first use, so only one stretch's activations live at a time.
    for (Operation *user : backward)
      for (OpOperand &operand : user->getOpOperands())
        operand.set(recompute(operand.get(), user));
  }

private:
  /// A head in chunks runs in the backward pass, where no stretch should lie beside its logits.
  void keepInputOfHead() {
    DenseSet<Value> readInForward;
    for (Operation *op : forward)
      for (Value operand : isView(op) ? ValueRange() : op->getOperands())
        readInForward.insert(viewedValue(operand));
    for (Operation *op : backward)
      if (auto product = dyn_cast<MatmulOp>(op))
        if (Value input = viewedValue(product.getLhs()); !readInForward.contains(input))
          checkpoints.insert(input);
  }

  Value recompute(Value value, Operation *user) {
    Operation *op = value.getDefiningOp();
    if (placeOf(op) != Place{segment} || isa<TransferOp, InputOp>(op) ||
        checkpoints.contains(value))
      return value;
    if (!copies.contains(value)) {
      SmallVector<Value> operands;
      for (Value operand : op->getOperands())
        operands.push_back(recompute(operand, user));
      Operation *copy = OpBuilder(user).clone(*op);
      copy->setOperands(operands);
      setPlace(copy, {segment, Phase::InputGradient});
      copies.map(op->getResults(), copy->getResults());
    }
    return copies.lookup(value);
  }

  const Provenance &provenance;
  int64_t segment;
  SmallVector<Operation *> forward, backward;
  DenseSet<Value> checkpoints;
  IRMapping copies;
};

struct Recompute : impl::RecomputePassBase<Recompute> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    FailureOr<Route> route = readRoute(module);
    if (failed(route))
      return signalPassFailure();
    SymbolTable symbols(module);
    auto schedule = findOp<ScheduleOp>(module);
    if (llvm::none_of(*route, [](DeviceOp device) { return device.getRecompute(); }))
      return markAllAnalysesPreserved();
    for (GraphOp graph : graphsOf(module, GraphMode::Train)) {
      Provenance provenance(graph, symbols);
      double boundaryBytes = typicalBoundaryBytes(graph, provenance);
      for (auto [segment, device] : llvm::enumerate(*route))
        if (device.getRecompute())
          Recomputer(*graph.getBody(), provenance, segment)
              .run(boundaryBytes,
                   usualInFlight(schedule ? schedule.getMicroBatches() : 1, route->size()));
    }
  }
};

} // namespace
} // namespace neb
