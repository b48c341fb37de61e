#include "passes/Cost.h"
#include "passes/Passes.h"
#include "passes/Placement.h"
#include "passes/schedule/Footprint.h"
#include "passes/schedule/FrozenPrefix.h"
#include "passes/schedule/Priorities.h"

#include <map>

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_OUTLINESTAGESPASS
#include "passes/Passes.h.inc"

namespace {

/// An order in which places can run: out along the route, and back.
struct RunsBefore {
  bool operator()(Place a, Place b) const { return key(a) < key(b); }
  static std::tuple<bool, int64_t, Phase> key(Place place) {
    bool backward = place.phase != Phase::Forward;
    return {backward, backward ? -place.segment : place.segment, place.phase};
  }
};

/// Makes one stage of a segment's two backward phases, unless its weight gradients should wait.
/// That stage is urgent only if an earlier segment needs its results.
void joinBackwardPhases(GraphOp graph, const Route &route) {
  DenseSet<int64_t> awaited;
  for (Operation &op : *graph.getBody())
    for (Value operand : op.getOperands())
      if (Place source = placeOf(operand);
          source.phase == Phase::InputGradient && source.segment != placeOf(&op).segment)
        awaited.insert(source.segment);
  ScheduleKind kind = scheduleKindOf(graph->getParentOfType<ModuleOp>());
  for (Operation &op : *graph.getBody()) {
    auto [segment, phase] = placeOf(&op);
    if (phase == Phase::InputGradient && !awaited.contains(segment))
      setPlace(&op, {segment, Phase::WeightGradient});
    else if (phase == Phase::WeightGradient && awaited.contains(segment) &&
             !defersWeightGradients(kind, DeviceOp(route[segment]).getRecompute()))
      setPlace(&op, {segment, Phase::InputGradient});
  }
}

class Outliner {
public:
  Outliner(GraphOp graph, const SymbolTable &symbols, const Route &route,
           DenseSet<Operation *> prefix)
      : graph(graph), body(*graph.getBody()), provenance(graph, symbols), route(route),
        prefix(std::move(prefix)) {}

  LogicalResult run() {
    joinBackwardPhases(graph, route);
    SmallVector<Operation *> old = llvm::to_vector(llvm::make_pointer_range(body));
    for (Operation *op : old) {
      for (Value operand : op->getOperands())
        if (RunsBefore()(placeOf(op), placeOf(operand)))
          return op->emitOpError("uses a value of a later stage");
      if (isa<TransferOp, OutputOp>(op))
        expose(op->getOperand(0), op);
      else if (!isa<InputOp>(op) && !isRepeatedInStages(op, provenance))
        copyInto(stageOf(op), op);
    }
    if (!prefix.empty())
      emit(Place(), frozen);
    for (auto &[place, stage] : stages)
      emit(place, stage);
    for (Operation *op : llvm::reverse(old))
      if (!isa<InputOp>(op) || op->use_empty())
        op->erase();
    return success();
  }

private:
  /// A stage as it grows. Its maps are keyed by the values of the graph before outlining.
  struct Stage {
    std::unique_ptr<Block> block = std::make_unique<Block>();
    IRMapping inside;
    SmallVector<Value> operands;
    llvm::SetVector<Value> results;
    SmallVector<Operation *> readers; ///< The transfers and outputs of its results.
  };

  Stage &stageOf(Operation *op) { return prefix.contains(op) ? frozen : stages[placeOf(op)]; }

  void copyInto(Stage &stage, Operation *op) {
    for (Value operand : op->getOperands())
      provide(stage, operand);
    Operation *copy = op->clone(stage.inside);
    copy->removeDiscardableAttr(kPlaceAttr);
    stage.block->push_back(copy);
  }

  /// Makes `value` available in `stage`, by repeating its op or as an operand.
  void provide(Stage &stage, Value value) {
    if (stage.inside.contains(value))
      return;
    Operation *op = value.getDefiningOp();
    // The frozen stage takes nothing but inputs.
    if (isRepeatedInStages(op, provenance) || (&stage == &frozen && !isa<InputOp>(op)))
      return copyInto(stage, op);
    if (!isa<InputOp, TransferOp>(op))
      stageOf(op).results.insert(value);
    stage.inside.map(value, stage.block->addArgument(value.getType(), value.getLoc()));
    stage.operands.push_back(value);
  }

  /// Makes `value` a result of the stage of its place, even if that stage only passes it on.
  void expose(Value value, Operation *reader) {
    Stage &stage = stageOf(value.getDefiningOp());
    provide(stage, value);
    stage.results.insert(value);
    stage.readers.push_back(reader);
  }

  void emit(Place place, Stage &stage) {
    auto ops = OpBuilder::atBlockEnd(&body);
    auto lookUp = [](IRMapping &mapping, auto &values) {
      return llvm::map_to_vector(values,
                                 [&](Value value) { return mapping.lookupOrDefault(value); });
    };
    Phase phase =
        graph.getMode() == GraphMode::Eval || graph.getSurvey() ? Phase::Evaluation : place.phase;
    auto op =
        StageOp::create(ops, graph.getLoc(), ValueRange(stage.results.getArrayRef()).getTypes(),
                        phase, (stringifyEnum(phase) + "." + Twine(place.segment)).str(),
                        DeviceOp(route[place.segment]).getName(), lookUp(outside, stage.operands));
    if (&stage == &frozen) {
      op.setName("frozen.0");
      op.setFrozen(true);
    }
    op.getRegion().push_back(stage.block.release());
    auto inside = OpBuilder::atBlockEnd(op.getBody());
    YieldOp::create(inside, graph.getLoc(), lookUp(stage.inside, stage.results));

    IRMapping results;
    results.map(stage.results, op.getResults());
    for (auto [value, result] : llvm::zip(stage.results, op.getResults()))
      if (!isa<InputOp, TransferOp>(value.getDefiningOp()))
        outside.map(value, result);
    for (Operation *reader : stage.readers) {
      Operation *copy = ops.clone(*reader, results);
      copy->setDiscardableAttrs(ArrayRef<NamedAttribute>());
      outside.map(reader->getResults(), copy->getResults());
    }
  }

  GraphOp graph;
  Block &body;
  Provenance provenance;
  const Route &route;
  DenseSet<Operation *> prefix;
  Stage frozen; ///< Of the prefix.
  std::map<Place, Stage, RunsBefore> stages;
  /// The old values as the outlined graph has them, between its stages.
  IRMapping outside;
};

struct OutlineStages : impl::OutlineStagesPassBase<OutlineStages> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    FailureOr<Route> route = readRoute(module);
    if (failed(route))
      return signalPassFailure();
    SymbolTable symbols(module);
    // Every bucket has the same stages. A card, or a processor with bf16, would lose more by a
    // frozen stage's plain products and its disk than it could gain.
    Traits first = traitsOf(route->front());
    DenseMap<Operation *, DenseSet<Operation *>> prefixes;
    if (first.isHost && first.precision != Precision::Bf16)
      for (GraphOp graph : graphsOf(module, GraphMode::Train))
        prefixes[graph] = findFrozenPrefix(graph, symbols);
    if (llvm::any_of(prefixes, [](const auto &ofGraph) { return ofGraph.second.empty(); }))
      prefixes.clear();
    for (GraphOp graph : module.getOps<GraphOp>())
      if (graph.getOps<StageOp>().empty() &&
          failed(Outliner(graph, symbols, *route, prefixes.lookup(graph)).run()))
        return signalPassFailure();
  }
};

} // namespace
} // namespace neb
