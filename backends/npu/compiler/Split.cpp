#include "backends/npu/compiler/Split.h"

#include "backends/npu/compiler/Assignment.h"

using namespace mlir;

namespace neb::npu {
namespace {

using format::Place;

/// An NPU's driver works on page-aligned memory where it lies, and copies any other.
constexpr uint64_t kPageBytes = 4096;

Place makePlace(Place::Space space, uint64_t index, Value value) {
  Place place;
  place.set_space(space);
  place.set_index(index);
  place.set_bytes(bytesOf(value));
  return place;
}

class Splitter {
public:
  explicit Splitter(StageOp stage)
      : stage(stage), assignment(stage), body(assignment.body()), turns(assignment.lastTurn() + 1) {
  }

  SplitStage run() {
    for (BlockArgument argument : body.getArguments())
      places[argument] = makePlace(Place::ARGUMENT, argument.getArgNumber(), argument);
    placeResults();
    // A stage stores only after all its reads, and a read is copied in wherever it is first used.
    SmallVector<Operation *> stores;
    for (Operation &op : body.without_terminator()) {
      if (isa<WriteOp, AccumulateOp>(op)) {
        stores.push_back(&op);
        provide(turns.back(), op.getOperand(0));
      } else if (!assignment.isRepeated(&op)) {
        copyInto(turns[assignment.turnOf(&op)], &op);
      }
    }
    for (const auto &[value, place] : passedOn) {
      provide(turns.back(), value);
      turns.back().results.emplace_back(value, place);
    }
    for (Operation *store : stores)
      copyInto(turns.back(), store);

    for (auto [index, turn] : llvm::enumerate(turns))
      if (!turn.block->empty() || !turn.results.empty())
        result.parts.push_back(finish(turn, /*isHosts=*/index % 2 == 0));
    return std::move(result);
  }

private:
  struct Turn {
    std::unique_ptr<Block> block = std::make_unique<Block>();
    IRMapping inside;
    SmallVector<Value> operands;
    std::vector<std::pair<Value, Place>> results;
  };

  /// A turn writes its share of the stage's results in place. The host copies the others.
  void placeResults() {
    for (auto [index, value] : llvm::enumerate(body.getTerminator()->getOperands())) {
      Place place = makePlace(Place::RESULT, index, value);
      if (places.contains(value) || assignment.isRepeated(value.getDefiningOp()))
        passedOn.emplace_back(value, place);
      else
        expose(value, place);
    }
  }

  void expose(Value value, const Place &place) {
    places[value] = place;
    turns[assignment.turnOf(value.getDefiningOp())].results.emplace_back(value, place);
  }

  uint64_t reserve(Value value) {
    return std::exchange(result.scratchBytes,
                         result.scratchBytes + llvm::alignTo(bytesOf(value), kPageBytes));
  }

  void copyInto(Turn &turn, Operation *op) {
    for (Value operand : op->getOperands())
      provide(turn, operand);
    turn.block->push_back(op->clone(turn.inside));
  }

  void provide(Turn &turn, Value value) {
    if (turn.inside.contains(value))
      return;
    if (assignment.isRepeated(value.getDefiningOp()))
      return copyInto(turn, value.getDefiningOp());
    if (!places.contains(value))
      expose(value, makePlace(Place::SCRATCH, reserve(value), value));
    turn.inside.map(value, turn.block->addArgument(value.getType(), value.getLoc()));
    turn.operands.push_back(value);
  }

  Part finish(Turn &turn, bool isHosts) {
    Part part = {std::make_unique<Block>()};
    part.call.set_on_host(isHosts);
    auto isScaled = [&](Value value) {
      return !isHosts && isFloat(value) && assignment.gradients().contains(value);
    };
    for (Value operand : turn.operands) {
      part.holder->addArgument(operand.getType(), operand.getLoc());
      Place &place = *part.call.add_arguments() = places.at(operand);
      place.set_is_gradient(isScaled(operand));
      if (isScaled(operand))
        place.set_scaled_offset(reserve(operand));
    }
    SmallVector<Value> yielded;
    for (const auto &[value, place] : turn.results) {
      yielded.push_back(turn.inside.lookup(value));
      (*part.call.add_results() = place).set_is_gradient(isScaled(value));
    }

    OpBuilder ops(stage.getContext());
    ops.setInsertionPointToEnd(turn.block.get());
    YieldOp::create(ops, stage.getLoc(), yielded);
    ops.setInsertionPointToEnd(part.holder.get());
    auto op = StageOp::create(ops, stage.getLoc(), ValueRange(yielded).getTypes(), stage.getPhase(),
                              stage.getName(), stage.getDevice(), part.holder->getArguments());
    op.getRegion().push_back(turn.block.release());

    SmallVector<FlatSymbolRefAttr> all = stage.getVariables();
    DenseSet<Attribute> seen;
    for (Operation &access : *op.getBody())
      if (FlatSymbolRefAttr name = accessedVariable(&access); name && seen.insert(name).second)
        *part.call.add_variables() =
            makePlace(Place::VARIABLE, llvm::find(all, name) - all.begin(),
                      isa<ReadOp>(access) ? access.getResult(0) : access.getOperand(0));
    return part;
  }

  StageOp stage;
  Assignment assignment;
  Block &body;
  std::vector<Turn> turns;
  DenseMap<Value, Place> places;
  std::vector<std::pair<Value, Place>> passedOn;
  SplitStage result;
};

} // namespace

SplitStage splitStage(StageOp stage) { return Splitter(stage).run(); }

} // namespace neb::npu
