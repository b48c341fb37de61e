#include "ir/Builder.h"
#include "passes/Passes.h"
#include "passes/replicate/SplitStage.h"
#include "passes/training/Moments.h"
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
    for (ReadOp read : stage.getOps<ReadOp>())
      if (symbols.lookup<VariableOp>(read.getVariable()).getPerBlock())
        block = kMomentBlock;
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
  VariableOp sliceOf(StringRef name) {
    VariableOp &slice = variables[name];
    if (!slice) {
      auto whole = symbols.lookup<VariableOp>(name);
      // A weight's slice is whole blocks, and has their scales for its own.
      int64_t unit = kSliceUnit * (Moment::suitsBytes(whole) && !whole.getPerBlock() ? block : 1);
      RankedTensorType type = whole.getTensorType();
      slice = whole.clone();
      slice.setSymName((name + ".slice").str());
      slice.setType(type.clone({sliceElements(type.getNumElements(), replicas, unit)}));
      slice.setSliceOf(whole.getName());
      symbols.insert(slice, std::next(Block::iterator(whole)));
    }
    return slice;
  }

  /// The slice of a value that comes from a variable or is the same throughout, or else null.
  Value sliceOf(Value value, int64_t size) {
    if (Value slice = slices.lookupOrNull(value))
      return slice;
    while (sizeOf(value) > 1 && value.getDefiningOp() && isView(value.getDefiningOp()))
      value = value.getDefiningOp()->getOperand(0);
    if (SplatElementsAttr splat; matchPattern(value, m_Constant(&splat)))
      return b.constant(splat.resizeSplat(typeOf(value).clone({size})));
    return sizeOf(value) == 1 ? b.broadcast(b.reshape(value, {1}), {size}) : Value();
  }

  /// Slices are flat, so this is for an op that only arranges elements, or works on whole blocks.
  Value rewriteBlocks(Operation *op) {
    Value input = op->getOperand(0), slice = slices.lookupOrNull(input);
    auto isBlocks = [&](Value value, int64_t width) {
      return block > 1 && rankOf(value) == 2 && shapeOf(value)[1] == width;
    };
    if (isa<ReshapeOp>(op))
      return slice;
    if (isa<BroadcastOp>(op) && isBlocks(input, 1) && isBlocks(op->getResult(0), block))
      return b.reshape(b.broadcast(b.unsqueeze(slice, 1), {sizeOf(slice), block}),
                       {sizeOf(slice) * block});
    auto reduce = dyn_cast<ReduceOp>(op);
    if (!reduce || !isBlocks(input, block) || reduce.getAxes() != ArrayRef<int64_t>{1})
      return {};
    int64_t count = sizeOf(slice) / block;
    return b.reshape(b.reduce(reduce.getKind(), b.reshape(slice, {count, block}), 1), {count});
  }

  LogicalResult rewrite(Operation *op) {
    if (auto write = dyn_cast<WriteOp>(op)) {
      VariableOp target = sliceOf(write.getVariable());
      Value value = sliceOf(write.getValue(), target.getTensorType().getNumElements());
      if (!value)
        return failure();
      b.create<WriteOp>(value, target.getName());
      write.erase();
      return success();
    }
    Value result = isa<UnaryOp, BinaryOp, CompareOp, SelectOp, ConvertOp, NarrowOp>(op)
                       ? rewriteElementwise(op)
                       : rewriteBlocks(op);
    if (result)
      slices.map(op->getResult(0), result);
    return success(result != nullptr);
  }

  Value rewriteElementwise(Operation *op) {
    auto sliced = llvm::find_if(op->getOperands(), [&](Value v) { return slices.contains(v); });
    int64_t size = sizeOf(slices.lookup(*sliced));
    auto operands =
        llvm::map_to_vector(op->getOperands(), [&](Value v) { return sliceOf(v, size); });
    if (llvm::is_contained(operands, Value()))
      return {};
    Operation *copy = ops.clone(*op);
    copy->setOperands(operands);
    copy->getResult(0).setType(typeOf(op->getResult(0)).clone({size}));
    return copy->getResult(0);
  }

  StageOp stage;
  SymbolTable &symbols;
  int64_t replicas;
  int64_t block = 1; ///< How many elements share a scale, if any do.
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
