#include "passes/replicate/SplitStage.h"

#include "ir/Builder.h"
#include "ir/Widening.h"
#include "passes/Passes.h"

using namespace mlir;

namespace neb {
namespace {

/// Whether `op` is cheaper to run again than to hand on.
bool isRepeated(Operation *op) {
  return op->getNumOperands() == 0 || widensWeight(op) || (isView(op) && !isKeptTranspose(op));
}

class Splitter {
public:
  explicit Splitter(StageOp stage) : stage(stage), body(*stage.getBody()) {}

  SmallVector<StageOp> run(function_ref<int(Operation *)> partOf) {
    assignParts(partOf);
    if (parts.size() < 2)
      return {stage};
    for (Operation &op : body.without_terminator())
      if (!isRepeated(&op))
        copyInto(parts[numbers.at(&op)], &op);
    SmallVector<Value> results(body.getTerminator()->getOperands());
    for (Value result : results)
      expose(result);

    outside.map(body.getArguments(), stage.getInputs());
    SmallVector<StageOp> chain;
    for (auto &[number, part] : parts)
      chain.push_back(emit(number, part, chain.empty() ? StageOp() : chain.back()));
    for (auto [old, value] : llvm::zip(stage.getResults(), results))
      old.replaceAllUsesWith(exposed.lookup(value));
    stage.erase();
    return chain;
  }

private:
  /// Its maps are keyed by the values of the whole stage.
  struct Part {
    std::unique_ptr<Block> block = std::make_unique<Block>();
    IRMapping inside;
    SmallVector<Value> operands;
    llvm::SetVector<Value> results;
  };

  void assignParts(function_ref<int(Operation *)> partOf) {
    for (Operation &op : body)
      if (isa<WriteOp, AccumulateOp>(op))
        parts[numbers[&op] = partOf(&op)];
    for (Operation &op : llvm::reverse(body)) {
      if (parts.empty() || numbers.contains(&op))
        continue;
      int number = parts.rbegin()->first;
      for (Operation *user : op.getUsers())
        number = std::min(number, numbers.at(user));
      numbers[&op] = number;
    }
  }

  void copyInto(Part &part, Operation *op) {
    for (Value operand : op->getOperands())
      provide(part, operand);
    part.block->push_back(op->clone(part.inside));
  }

  void provide(Part &part, Value value) {
    if (part.inside.contains(value))
      return;
    Operation *op = value.getDefiningOp();
    if (op && isRepeated(op))
      return copyInto(part, op);
    if (op)
      parts[numbers.at(op)].results.insert(value);
    part.inside.map(value, part.block->addArgument(value.getType(), value.getLoc()));
    part.operands.push_back(value);
  }

  void expose(Value value) {
    Operation *op = value.getDefiningOp();
    Part &part = op ? parts[numbers.at(op)] : parts.rbegin()->second;
    provide(part, value);
    part.results.insert(value);
  }

  StageOp emit(int number, Part &part, StageOp previous) {
    auto lookUp = [](IRMapping &mapping, auto &values) {
      return llvm::map_to_vector(values, [&](Value value) { return mapping.lookup(value); });
    };
    SmallVector<Value> operands = lookUp(outside, part.operands);
    SmallVector<Value> results = lookUp(part.inside, part.results);
    OpBuilder inside(stage.getContext());
    inside.setInsertionPointToEnd(part.block.get());
    // Only operands order stages, so each part takes some result of the one before.
    if (previous &&
        llvm::none_of(operands, [&](Value v) { return v.getDefiningOp() == previous; })) {
      operands.push_back(previous.getResult(0));
      part.block->addArgument(operands.back().getType(), stage.getLoc());
    }
    if (results.empty() && number != parts.rbegin()->first)
      results.push_back(Builder(inside, stage.getLoc()).splat({}, inside.getF32Type(), 0));
    YieldOp::create(inside, stage.getLoc(), results);

    OpBuilder ops(stage);
    auto op = StageOp::create(ops, stage.getLoc(), ValueRange(results).getTypes(), operands,
                              stage->getAttrs());
    if (number > 0)
      op.setName((stage.getName() + "/" + Twine(number)).str());
    op.getRegion().push_back(part.block.release());
    for (auto [value, result] : llvm::zip(part.results, op.getResults())) {
      exposed.map(value, result);
      if (!outside.contains(value))
        outside.map(value, result);
    }
    return op;
  }

  StageOp stage;
  Block &body;
  DenseMap<Operation *, int> numbers;
  std::map<int, Part> parts;
  /// The old values as the graph has them between the parts, and as the parts' results.
  IRMapping outside, exposed;
};

} // namespace

int64_t replicasOf(StageOp stage) {
  return stage->getParentOfType<ModuleOp>().lookupSymbol<DeviceOp>(stage.getDevice()).getReplicas();
}

SmallVector<StageOp> splitStage(StageOp stage, function_ref<int(Operation *)> partOf) {
  return Splitter(stage).run(partOf);
}

} // namespace neb
