// Finds the causal mask and the sliding window inside an attention's bias, however the model
// combined them with its padding mask. They leave a band of diagonals open. The bias is traced down
// to the constants that it is computed from: outside the band, to prove that every score is blocked
// there, and inside, to build a bias that holds there. As a rule that one depends on the key alone,
// so no `[Q, K]` tensor is left.
//
//   %seen = and (compare le %column, %row), %real
//   attention bias (select %seen, 0, -inf)   =>   attention bias (select %real, 0, -inf) {causal}
#include "passes/simplify/ElementFacts.h"
#include "passes/simplify/Rules.h"

using namespace mlir;

namespace neb::simplify {
namespace {

class BandTracer {
public:
  /// Whether `scores` blocks every key in `band`.
  bool blocks(Value scores, Band band);
  /// The least distance from which `scores` blocks all earlier keys, or all later ones. Zero if
  /// there is none.
  int64_t findReach(Value scores, bool ofLater);
  /// A tensor that equals `value` within `band`.
  Value buildWithin(Value value, Band band, OpBuilder &ops);

private:
  using Key = std::pair<void *, Band>;

  bool inferBlocked(Operation *op, Band band);

  ElementFacts facts;
  std::map<Key, bool> blocked;
  std::map<Key, Value> built;
};

/// Every blocking score counts as minus infinity here, whatever is added to it.
bool BandTracer::inferBlocked(Operation *op, Band band) {
  auto blocks = [&](unsigned index) { return this->blocks(op->getOperand(index), band); };
  auto known = [&](unsigned index) { return facts.uniform(op->getOperand(index), band); };
  if (isa<BroadcastOp, ReshapeOp, ConvertOp>(op))
    return keepsPlaces(op) && isFloat(op->getOperand(0)) && blocks(0);
  if (isa<SelectOp>(op))
    return (known(0) == 0 || blocks(1)) && (known(0) == 1 || blocks(2));
  Value result = op->getResult(0);
  if (matchBinary(result, BinaryKind::Add) || matchBinary(result, BinaryKind::Min))
    return blocks(0) || blocks(1);
  if (matchBinary(result, BinaryKind::Max))
    return blocks(0) && blocks(1);
  return matchBinary(result, BinaryKind::Mul) &&
         ((blocks(0) && known(1) >= 1) || (blocks(1) && known(0) >= 1));
}

bool BandTracer::blocks(Value scores, Band band) {
  Key key(scores.getAsOpaquePointer(), band);
  if (auto found = blocked.find(key); found != blocked.end())
    return found->second;
  std::optional<double> number = facts.uniform(scores, band);
  bool result = number ? *number <= kBlockedScore : inferBlocked(scores.getDefiningOp(), band);
  return blocked[key] = result;
}

int64_t BandTracer::findReach(Value scores, bool ofLater) {
  auto isOpen = [&](int64_t from) {
    return !blocks(scores, ofLater ? Band{.least = from} : Band{.most = -from});
  };
  int64_t farthest = shapeOf(scores).end()[ofLater ? -1 : -2] - 1;
  if (isOpen(farthest))
    return 0;
  return isOpen(1) ? *llvm::partition_point(llvm::seq<int64_t>(1, farthest + 1), isOpen) : 1;
}

Value BandTracer::buildWithin(Value value, Band band, OpBuilder &ops) {
  Key key(value.getAsOpaquePointer(), band);
  if (auto found = built.find(key); found != built.end())
    return found->second;
  if (matchSplat(value))
    return value;
  Operation *op = value.getDefiningOp();
  Builder b(ops, op->getLoc());
  Value result = value;
  if (auto number = facts.isConstant(value) ? facts.uniform(value, band) : std::nullopt) {
    result = b.splatLike(value, *number);
  } else if (spansBothAxes(value) && keepsPlaces(op)) {
    auto operands = llvm::map_to_vector(op->getOperands(),
                                        [&](Value each) { return buildWithin(each, band, ops); });
    result = cloneWith(b, op, operands, shapeOf(value));
  }
  return built[key] = result;
}

} // namespace

bool findBandedAttention(GraphOp graph) {
  BandTracer tracer;
  bool found = false;
  for (AttentionOp attention : graph.getOps<AttentionOp>()) {
    Value bias = attention.getBias();
    if (!bias || attention.getCausal() || attention.getWindow() > 0 || !spansBothAxes(bias))
      continue;
    int64_t later = tracer.findReach(bias, true), earlier = tracer.findReach(bias, false);
    bool isCausal = later == 1;
    int64_t window = later > 0 && earlier > 0 ? std::max(later, earlier) : 0;
    if (!isCausal && window == 0)
      continue;
    Band open = window > 0 ? Band{1 - window, window - 1} : kEverywhere;
    open.most = isCausal ? 0 : open.most;
    OpBuilder ops(attention);
    attention.getBiasMutable().assign(tracer.buildWithin(bias, open, ops));
    attention.setCausal(isCausal);
    attention.setWindow(window);
    found = true;
  }
  return found;
}

} // namespace neb::simplify
