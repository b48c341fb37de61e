#include "ir/Builder.h"
#include "passes/Passes.h"
#include "passes/replicate/SplitStage.h"
#include "support/Slices.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_SLICEUPDATEPASS
#include "passes/Passes.h.inc"

namespace {

class Slicer {
public:
  Slicer(StageOp stage, SymbolTable &symbols)
      : stage(stage), symbols(symbols), replicas(replicasOf(stage)), ops(stage.getContext()),
        b(ops, stage.getLoc()) {}

  LogicalResult run() {
    Block &body = *stage.getBody();
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(body))) {
      ops.setInsertionPoint(op);
      if (auto read = dyn_cast<ReadOp>(op))
        slices.map(read.getResult(), b.read(sliceOf(read.getVariable())));
      else if (isa<WriteOp>(op) ||
               llvm::any_of(op->getOperands(), [&](Value v) { return slices.contains(v); }))
        if (failed(rewrite(op)))
          return op->emitOpError("treats a weight's elements unlike, so replicas cannot share it");
    }
    eraseDeadOps(body);
    stage.setSliced(true);
    return success();
  }

private:
  RankedTensorType sliceType(Type whole) const {
    auto type = cast<RankedTensorType>(whole);
    return type.clone({sliceElements(type.getNumElements(), replicas)});
  }

  VariableOp sliceOf(StringRef name) {
    VariableOp &slice = variables[name];
    if (!slice) {
      auto whole = symbols.lookup<VariableOp>(name);
      slice = whole.clone();
      slice.setSymName((name + ".slice").str());
      slice.setType(sliceType(whole.getType()));
      slice.setSliceOf(whole.getName());
      symbols.insert(slice, std::next(Block::iterator(whole)));
    }
    return slice;
  }

  /// The slice of a value that comes from a variable or is the same throughout, or else null.
  Value sliceOf(Value value) {
    if (Value slice = slices.lookupOrNull(value))
      return slice;
    Shape shape(sliceType(value.getType()).getShape());
    while (sizeOf(value) > 1 && value.getDefiningOp() && isView(value.getDefiningOp()))
      value = value.getDefiningOp()->getOperand(0);
    if (SplatElementsAttr splat; matchPattern(value, m_Constant(&splat)))
      return b.constant(splat.resizeSplat(typeOf(value).clone(shape)));
    return sizeOf(value) == 1 ? b.broadcast(b.reshape(value, {1}), shape) : Value();
  }

  LogicalResult rewrite(Operation *op) {
    auto operands = llvm::map_to_vector(op->getOperands(), [&](Value v) { return sliceOf(v); });
    if (llvm::is_contained(operands, Value()))
      return failure();
    if (auto write = dyn_cast<WriteOp>(op)) {
      b.create<WriteOp>(operands[0], sliceOf(write.getVariable()).getName());
      write.erase();
      return success();
    }
    if (!isa<UnaryOp, BinaryOp, CompareOp, SelectOp, ConvertOp, NarrowOp>(op))
      return failure();
    Operation *copy = ops.clone(*op);
    copy->setOperands(operands);
    copy->getResult(0).setType(sliceType(op->getResult(0).getType()));
    slices.map(op->getResult(0), copy->getResult(0));
    return success();
  }

  StageOp stage;
  SymbolTable &symbols;
  int64_t replicas;
  OpBuilder ops;
  Builder b;
  IRMapping slices;
  llvm::StringMap<VariableOp> variables;
};

struct SliceUpdate : impl::SliceUpdatePassBase<SliceUpdate> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    auto clears = [&](Operation *store) {
      return symbols.lookup<VariableOp>(accessedVariable(store).getValue()).getKind() ==
             VariableKind::Accumulator;
    };
    for (GraphOp graph : graphsOf(getOperation(), GraphMode::Update))
      for (StageOp stage : llvm::to_vector(graph.getOps<StageOp>()))
        if (stage.getPhase() == Phase::Update && replicasOf(stage) > 1 &&
            !llvm::all_of(stage.getOps<WriteOp>(), clears) &&
            failed(Slicer(splitStage(stage, clears).front(), symbols).run()))
          return signalPassFailure();
  }
};

} // namespace
} // namespace neb
