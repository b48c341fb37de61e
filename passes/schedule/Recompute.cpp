#include "passes/Cost.h"
#include "passes/Passes.h"
#include "passes/Placement.h"
#include "passes/analysis/Provenance.h"
#include "passes/schedule/Footprint.h"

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

  void run(int64_t inFlight) {
    chooseCheckpoints(inFlight);
    // Each op comes just before its first use, so only one stretch's activations live at a time.
    for (Operation *user : backward)
      for (OpOperand &operand : user->getOpOperands())
        operand.set(recompute(operand.get(), user));
  }

private:
  bool isActivation(Value value) const {
    return provenance[value].learned && provenance[value].data;
  }

  /// Ends each stretch of the forward pass where least is alive, and keeps what is.
  void chooseCheckpoints(int64_t inFlight) {
    DenseSet<Value> saved;
    for (Operation *op : backward)
      for (Value operand : op->getOperands())
        saved.insert(viewedValue(operand));
    DenseMap<Value, size_t> lastUses;
    for (auto [index, op] : llvm::enumerate(forward))
      for (Value operand : op->getOperands())
        lastUses[viewedValue(operand)] = index;

    struct Point {
      SmallVector<Value> alive;
      double aliveBytes = 0, savedBytes = 0;
    };
    std::vector<Point> points;
    Point point;
    std::vector<double> sizes;
    for (auto [index, op] : llvm::enumerate(forward)) {
      for (Value result : op->getResults()) {
        if (isView(op) || !isActivation(result))
          continue;
        point.alive.push_back(result);
        point.savedBytes += saved.contains(result) ? bytesOf(result) : 0;
        sizes.push_back(bytesOf(result));
      }
      llvm::erase_if(point.alive, [&](Value value) { return lastUses.lookup(value) <= index; });
      point.aliveBytes = 0;
      for (Value value : point.alive)
        point.aliveBytes += bytesOf(value);
      points.push_back(point);
    }

    double stretch = stretchBytes(point.savedBytes, typicalBytes(std::move(sizes)), inFlight);
    for (double start = 0; stretch > 0 && start + stretch < point.savedBytes;) {
      auto after = [&](double bytes) {
        return std::ranges::upper_bound(points, bytes, {}, &Point::savedBytes);
      };
      auto first = after(start + stretch / 2);
      auto end = std::ranges::min_element(
          first, std::max(first + 1, after(start + 1.5 * stretch)), {}, [&](const Point &other) {
            return std::pair(other.aliveBytes, std::abs(other.savedBytes - start - stretch));
          });
      checkpoints.insert_range(end->alive);
      start = end->savedBytes;
    }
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
    if (llvm::none_of(*route, [](CloudOp cloud) { return cloud.getRecompute(); }))
      return markAllAnalysesPreserved();
    for (GraphOp graph : graphsOf(module, GraphMode::Train)) {
      Provenance provenance(graph, symbols);
      for (auto [segment, cloud] : llvm::enumerate(*route))
        if (cloud.getRecompute())
          Recomputer(*graph.getBody(), provenance, segment)
              .run(std::min<int64_t>(cloud.getInFlight().value_or(1), route->size() - segment));
    }
  }
};

} // namespace
} // namespace neb
