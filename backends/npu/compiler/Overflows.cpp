#include "backends/npu/compiler/Overflows.h"

#include "backends/npu/Target.h"
#include "backends/npu/compiler/Gradients.h"
#include "ir/Builder.h"

using namespace mlir;

namespace neb::npu {
namespace {

/// The ends of fp16's range at which a value would spoil a result. A mask may lie at one of them.
struct Ends {
  bool top = false, bottom = false;

  bool isOne() const { return top != bottom; }
};

constexpr Ends kBoth = {true, true};

struct Need {
  Ends ends;
  /// False if a saturated element can only go unchanged into a value that is counted.
  bool isCounted = false;
};

bool onlyMoves(Operation *op) {
  return isa<ReshapeOp, TransposeOp, BroadcastOp, SliceOp, PadOp, ConcatOp>(op);
}

bool isUnary(Operation *op, std::initializer_list<UnaryKind> kinds) {
  auto unary = dyn_cast<UnaryOp>(op);
  return unary && llvm::is_contained(kinds, unary.getKind());
}

bool isBinary(Operation *op, BinaryKind kind) {
  auto binary = dyn_cast<BinaryOp>(op);
  return binary && binary.getKind() == kind;
}

bool isReduction(Operation *op, ReduceKind kind) {
  auto reduce = dyn_cast<ReduceOp>(op);
  return reduce && reduce.getKind() == kind;
}

/// What an op that is no `yield` needs of an operand, given what is needed of its result.
Need needOf(OpOperand &operand, Ends ofResult, bool isResultCounted) {
  using enum UnaryKind;
  Operation *op = operand.getOwner();
  if (onlyMoves(op))
    return {ofResult, isResultCounted};
  if (isa<CompareOp>(op) || isUnary(op, {Sign, Tanh, Erf, Sigmoid}))
    return {};
  if (isa<SelectOp>(op))
    return {ofResult, false};
  if (isBinary(op, BinaryKind::Max) || isReduction(op, ReduceKind::Max))
    return {{.top = ofResult.top}, false};
  if (isBinary(op, BinaryKind::Min) || isReduction(op, ReduceKind::Min))
    return {{.bottom = ofResult.bottom}, false};
  if (isa<SoftmaxOp>(op) || isUnary(op, {Exp}))
    return {{.top = true}, true};
  // A mask is made by a product with a constant, and added to scores or taken from them.
  bool carriesMask = isBinary(op, BinaryKind::Add) || isBinary(op, BinaryKind::Sub) ||
                     (isBinary(op, BinaryKind::Mul) && matchPattern(operand.get(), m_Constant()));
  if (!carriesMask || !ofResult.isOne())
    return {kBoth, true};
  if (isBinary(op, BinaryKind::Sub) && operand.getOperandNumber() == 1)
    std::swap(ofResult.top, ofResult.bottom);
  return {ofResult, true};
}

/// Whether `value` can be out of range at `ends` when all that it is made of is in range.
bool mayOverflow(Value value, Ends ends) {
  using enum UnaryKind;
  Operation *op = value.getDefiningOp();
  if (!op)
    return true;
  if (auto constant = dyn_cast<ConstantOp>(op)) {
    DenseElementsAttr elements = constant.getValue();
    auto numbers = elements.getValues<float>();
    return std::any_of(
        numbers.begin(), elements.isSplat() ? numbers.begin() + 1 : numbers.end(),
        [&](float x) { return std::abs(x) >= kLargestFp16 && (x > 0 ? ends.top : ends.bottom); });
  }
  return !onlyMoves(op) && !isa<SoftmaxOp, ConvertOp>(op) &&
         !isUnary(op, {Neg, Abs, Sign, Floor, Ceil, Round, Sqrt, Sin, Cos, Tanh, Erf, Sigmoid});
}

/// For each value that a result depends on, what its users need of it together.
llvm::MapVector<Value, Need> findNeeds(Block &body) {
  llvm::MapVector<Value, Need> needs;
  DenseSet<Value> yielded(llvm::from_range, body.getTerminator()->getOperands());
  for (Operation &op : llvm::reverse(body.without_terminator())) {
    Value result = op.getResult(0);
    if (!needs.contains(result) && !yielded.contains(result))
      continue;
    Need need = needs.lookup(result);
    // A product holds no mask. What serves as one here does so in later stages too.
    bool isMask = need.ends.isOne() && need.isCounted;
    if (isa<MatmulOp>(op) || (yielded.contains(result) && !isMask))
      need = {kBoth, true};
    needs[result] = need;
    for (OpOperand &operand : op.getOpOperands()) {
      Need more = needOf(operand, need.ends, need.isCounted), &all = needs[operand.get()];
      all.ends.top |= more.ends.top;
      all.ends.bottom |= more.ends.bottom;
      all.isCounted |= more.isCounted;
    }
  }
  return needs;
}

} // namespace

bool countOverflows(StageOp stage, ArrayRef<bool> areArgumentsGradients) {
  Block &body = *stage.getBody();
  Gradients gradients(body, areArgumentsGradients);
  OpBuilder ops(stage.getContext());
  Builder b(ops, stage.getLoc());
  std::array<SmallVector<Value>, 2> counts;
  for (auto [value, need] : findNeeds(body)) {
    if (!isFloat(value) || !need.isCounted || (!need.ends.top && !need.ends.bottom) ||
        !mayOverflow(value, need.ends))
      continue;
    // Right after the value, so that counting keeps nothing alive.
    ops.setInsertionPointAfterValue(value);
    Value size =
        need.ends.bottom ? b.unary(need.ends.top ? UnaryKind::Abs : UnaryKind::Neg, value) : value;
    Value flags = b.convert(b.compare(Predicate::Ge, size, kLargestFp16), ops.getF32Type());
    counts[gradients.contains(value)].push_back(b.reshape(b.sumTo(flags, {}), 1));
  }
  if (counts[0].empty() && counts[1].empty())
    return false;

  Operation *yield = body.getTerminator();
  ops.setInsertionPoint(yield);
  auto totals = llvm::map_to_vector(counts, [&](ArrayRef<Value> parts) {
    return parts.empty() ? b.splat(1, ops.getF32Type(), 0) : b.sum(b.concat(parts, 0), 0);
  });
  yield->insertOperands(yield->getNumOperands(), b.concat(totals, 0));
  return true;
}

} // namespace neb::npu
