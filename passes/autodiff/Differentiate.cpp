#include "passes/Passes.h"
#include "passes/Placement.h"
#include "passes/autodiff/Chunks.h"
#include "passes/autodiff/Rules.h"

#include "passes/autodiff/Differentiable.cpp.inc"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_DIFFERENTIATEPASS
#include "passes/Passes.h.inc"

namespace {

/// The accumulators of the weights' gradients. Each segment that uses a weight has its own, since
/// the order in which two stages would add to one depends on when messages arrive.
class Accumulators {
public:
  explicit Accumulators(SymbolTable &symbols) : symbols(symbols) {}

  VariableOp get(VariableOp weight, int64_t segment) {
    VariableOp &accumulator = known[{weight, segment}];
    if (!accumulator) {
      OpBuilder ops(weight.getContext());
      accumulator =
          VariableOp::create(ops, weight.getLoc(), VariableKind::Accumulator,
                             (weight.getName() + ".gradient." + Twine(segment)).str(),
                             weight.getType(), weight.getDeviceAttr(), weight.getNameAttr());
      symbols.insert(accumulator, std::next(Block::iterator(weight)));
    }
    return accumulator;
  }

  bool empty() const { return known.empty(); }

private:
  SymbolTable &symbols;
  DenseMap<std::pair<Operation *, int64_t>, VariableOp> known;
};

/// Walks one graph backward from its loss, and builds the gradients at its end.
class BackwardPass final : public Pullback {
public:
  BackwardPass(GraphOp graph, PlacingBuilder &ops, SymbolTable &symbols, Accumulators &accumulators)
      : Pullback(ops, graph.getLoc()), body(*graph.getBody()), place(ops.place), symbols(symbols),
        accumulators(accumulators) {}

  LogicalResult run(OutputOp loss) {
    SmallVector<Operation *> activeOps = findActiveOps();
    ops.setInsertionPointToEnd(&body);
    enter(loss);
    Value seed = splatLike(loss.getValue(), 1);
    seed.getDefiningOp()->setAttr(kSeedAttr, ops.getUnitAttr());
    give(loss.getValue(), seed);
    for (Operation *op : llvm::reverse(activeOps))
      if (llvm::any_of(op->getResults(), [&](Value result) { return parts.contains(result); }))
        visit(op);
    eraseDeadOps(body);
    deferWeightGradients();
    moveChunksToTheirGradients(body);
    return failure(refused);
  }

  bool needs(Value operand) const override { return active.contains(operand); }

  void give(Value operand, Value part) override {
    if (needs(operand))
      parts[operand].push_back(part);
  }

  Value gradientOf(Value result) override {
    Value sum;
    for (Value part : parts.lookup(result))
      sum = sum ? add(sum, part) : part;
    return sum;
  }

  void refuse(const Twine &form) override {
    emitError(loc) << "training needs the gradient of " << form
                   << ", which has none; freeze the weights before it";
    refused = true;
  }

private:
  /// The ops whose results depend on a trained weight through floats alone.
  SmallVector<Operation *> findActiveOps() {
    SmallVector<Operation *> found;
    for (Operation &op : body) {
      if (isa<AtStartOp>(op))
        continue;
      auto read = dyn_cast<ReadOp>(op);
      if (read ? variableOf(read).getKind() != VariableKind::Weight
               : llvm::none_of(op.getOperands(), [&](Value operand) { return needs(operand); }))
        continue;
      found.push_back(&op);
      active.insert_range(
          llvm::make_filter_range(op.getResults(), [](Value result) { return isFloat(result); }));
    }
    return found;
  }

  VariableOp variableOf(ReadOp read) { return symbols.lookup<VariableOp>(read.getVariable()); }

  void enter(Operation *op) {
    loc = op->getLoc();
    place = {placeOf(op).segment, Phase::InputGradient};
  }

  void visit(Operation *op) {
    if (!isa<ReadOp, TransferOp, Differentiable>(op)) {
      loc = op->getLoc();
      return refuse(op->getName().getStringRef());
    }
    enter(op);
    gradient = gradientOf(op->getResult(0));

    if (auto read = dyn_cast<ReadOp>(op)) {
      create<AccumulateOp>(gradient, accumulators.get(variableOf(read), place.segment).getName());
    } else if (auto transfer = dyn_cast<TransferOp>(op)) {
      place.segment = placeOf(transfer.getInput()).segment;
      give(transfer.getInput(),
           create<TransferOp>(gradient, transfer.getTarget(), transfer.getSource(),
                              transfer.getExact(), transfer.getRowStride()));
    } else {
      cast<Differentiable>(op).pullBack(*this);
    }
    if (isa<MatmulOp>(op) && op->hasAttr(kChunkAttr))
      if (auto read = op->getOperand(1).getDefiningOp<ReadOp>(); read && needs(read))
        urgent.insert(
            accumulators.get(variableOf(read), placeOf(read.getOperation()).segment).getName());
  }

  /// Moves to the later phase what only matrices' gradients need. A vector's gradient does not
  /// wait: it costs little, and waiting would keep whole activations alive. Nor does that of a
  /// head in chunks, which would keep every chunk.
  void deferWeightGradients() {
    for (Operation &op : llvm::reverse(body)) {
      Place own = placeOf(&op), later = {own.segment, Phase::WeightGradient};
      if (own.phase != Phase::InputGradient || isa<TransferOp>(op))
        continue;
      auto accumulate = dyn_cast<AccumulateOp>(op);
      if (accumulate
              ? rankOf(accumulate.getValue()) > 1 && !urgent.contains(accumulate.getVariable())
              : llvm::all_of(op.getUsers(),
                             [&](Operation *user) { return placeOf(user) == later; }))
        setPlace(&op, later);
    }
  }

  Block &body;
  Place &place;
  SymbolTable &symbols;
  Accumulators &accumulators;
  DenseSet<Value> active;
  /// The terms of each value's gradient. They are summed in the segment that made the value.
  DenseMap<Value, SmallVector<Value, 2>> parts;
  DenseSet<StringRef> urgent; ///< Accumulators.
  bool refused = false;
};

struct Differentiate : impl::DifferentiatePassBase<Differentiate> {
  void getDependentDialects(DialectRegistry &registry) const override {
    registry.addExtension(+[](MLIRContext *context, NebDialect *) {
      attachElementwiseRules(*context);
      attachMovementRules(*context);
      attachReductionRules(*context);
      attachCompositeRules(*context);
    });
  }

  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    Accumulators accumulators(symbols);
    for (GraphOp graph : graphsOf(getOperation(), GraphMode::Train)) {
      OutputOp loss = graph.findOutput(kLossSumOutput);
      if (!loss) {
        graph.emitOpError("has no loss; run neb-attach-loss first");
        return signalPassFailure();
      }
      PlacingBuilder ops(&getContext());
      if (failed(BackwardPass(graph, ops, symbols, accumulators).run(loss)))
        return signalPassFailure();
      if (accumulators.empty()) {
        emitError(loss.getLoc(), "nothing can train: the loss depends on no weight that is not "
                                 "frozen");
        return signalPassFailure();
      }
    }
  }
};

} // namespace
} // namespace neb
