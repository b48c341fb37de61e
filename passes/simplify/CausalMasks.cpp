// Finds the causal mask inside an attention's bias, however the model combined it with its padding
// mask. The bias is traced twice, down to the constants that it is computed from: above the
// diagonal, to prove that every score is blocked there, and on and below it, to build a bias that
// holds there. As a rule that one depends on the key alone, so no `[Q, K]` tensor is left.
//
//   %seen = and (compare le %column, %row), %real
//   attention bias (select %seen, 0, -inf)   =>   attention bias (select %real, 0, -inf) {causal}
#include "passes/simplify/ElementFacts.h"
#include "passes/simplify/Rules.h"

using namespace mlir;

namespace neb::simplify {
namespace {

class TriangleTracer {
public:
  /// Whether `scores` blocks every key above the diagonal.
  bool blocksAbove(Value scores);
  /// A tensor that equals `value` on and below the diagonal.
  Value buildBelow(Value value, OpBuilder &ops);

private:
  bool inferBlocked(Operation *op);

  ElementFacts facts;
  llvm::DenseMap<Value, bool> blocked;
  llvm::DenseMap<Value, Value> belowValues;
};

/// Every blocking score counts as minus infinity here, whatever is added to it.
bool TriangleTracer::inferBlocked(Operation *op) {
  auto blocks = [&](unsigned index) { return blocksAbove(op->getOperand(index)); };
  auto above = [&](unsigned index) { return facts.uniform(op->getOperand(index), kAboveDiagonal); };
  if (isa<BroadcastOp, ReshapeOp, ConvertOp>(op))
    return keepsPlaces(op) && isFloat(op->getOperand(0)) && blocks(0);
  if (isa<SelectOp>(op))
    return (above(0) == 0 || blocks(1)) && (above(0) == 1 || blocks(2));
  Value result = op->getResult(0);
  if (matchBinary(result, BinaryKind::Add) || matchBinary(result, BinaryKind::Min))
    return blocks(0) || blocks(1);
  if (matchBinary(result, BinaryKind::Max))
    return blocks(0) && blocks(1);
  return matchBinary(result, BinaryKind::Mul) &&
         ((blocks(0) && above(1) >= 1) || (blocks(1) && above(0) >= 1));
}

bool TriangleTracer::blocksAbove(Value scores) {
  if (auto found = blocked.find(scores); found != blocked.end())
    return found->second;
  std::optional<double> number = facts.uniform(scores, kAboveDiagonal);
  bool result = number ? *number <= kBlockedScore : inferBlocked(scores.getDefiningOp());
  return blocked[scores] = result;
}

Value TriangleTracer::buildBelow(Value value, OpBuilder &ops) {
  if (Value found = belowValues.lookup(value))
    return found;
  if (matchSplat(value))
    return value;
  Operation *op = value.getDefiningOp();
  Builder b(ops, op->getLoc());
  Value result = value;
  if (auto number = facts.isConstant(value) ? facts.uniform(value, kUpToDiagonal) : std::nullopt) {
    result = b.splatLike(value, *number);
  } else if (spansBothAxes(value) && keepsPlaces(op)) {
    auto operands =
        llvm::map_to_vector(op->getOperands(), [&](Value each) { return buildBelow(each, ops); });
    result = cloneWith(b, op, operands, shapeOf(value));
  }
  return belowValues[value] = result;
}

} // namespace

bool findCausalAttention(GraphOp graph) {
  TriangleTracer tracer;
  bool found = false;
  for (AttentionOp attention : graph.getOps<AttentionOp>()) {
    Value bias = attention.getBias();
    if (!bias || attention.getCausal() || !spansBothAxes(bias) || !tracer.blocksAbove(bias))
      continue;
    OpBuilder ops(attention);
    attention.getBiasMutable().assign(tracer.buildBelow(bias, ops));
    attention.setCausal(true);
    found = true;
  }
  return found;
}

} // namespace neb::simplify
