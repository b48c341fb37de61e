#include "passes/simplify/Rules.h"

#include <mlir/Transforms/GreedyPatternRewriteDriver.h>

#include <cmath>

using namespace mlir;

namespace neb::simplify {
namespace {

class RulePattern : public RewritePattern {
public:
  using Apply = llvm::function_ref<Value(Operation *, Builder &)>;

  RulePattern(MLIRContext *context, Apply apply)
      : RewritePattern(MatchAnyOpTypeTag(), /*benefit=*/1, context), apply(apply) {}

  LogicalResult matchAndRewrite(Operation *op, PatternRewriter &rewriter) const override {
    if (op->getNumResults() != 1 || isa<ConstantOp, InputOp, ReadOp>(op))
      return failure();
    Builder b(rewriter, op->getLoc());
    Value replacement = apply(op, b);
    if (!replacement)
      return failure();
    rewriter.replaceOp(op, replacement);
    return success();
  }

private:
  Apply apply;
};

void collectFactors(Product &product, Value value, bool mayExpand) {
  BinaryOp multiply = matchBinary(value, BinaryKind::Mul);
  BinaryOp divide = matchBinary(value, BinaryKind::Div);
  auto collect = [&](Value operand) { collectFactors(product, operand, operand.hasOneUse()); };
  if (std::optional<double> number = matchSplat(value)) {
    product.coefficient *= *number;
  } else if (mayExpand && multiply) {
    collect(multiply.getLhs());
    collect(multiply.getRhs());
  } else if (mayExpand && divide && matchSplat(divide.getRhs())) {
    product.coefficient /= *matchSplat(divide.getRhs());
    collect(divide.getLhs());
  } else {
    product.factors.push_back(value);
  }
}

} // namespace

bool RuleSet::applyTo(GraphOp graph) const {
  auto applyFirst = [&](Operation *op, Builder &b) -> Value {
    for (const auto &rule : rules)
      if (Value replacement = rule(op, b))
        return replacement;
    return nullptr;
  };
  RewritePatternSet patterns(graph.getContext());
  patterns.add<RulePattern>(graph.getContext(), applyFirst);
  // Hoisting constants would cost them their locations. Stopping early leaves a correct graph.
  auto config = GreedyRewriteConfig().setUseTopDownTraversal().enableConstantCSE(false);
  bool changed = false;
  (void)applyPatternsGreedily(graph.getRegion(), std::move(patterns), config, &changed);
  return changed;
}

std::optional<double> matchSplat(Value value) {
  auto constant = value.getDefiningOp<ConstantOp>();
  if (!constant || !constant.getValue().isSplat())
    return std::nullopt;
  if (isFloat(value))
    return constant.getValue().getSplatValue<APFloat>().convertToDouble();
  APInt integer = constant.getValue().getSplatValue<APInt>();
  return integer.roundToDouble(/*isSigned=*/integer.getBitWidth() > 1);
}

Value matchUnary(Value value, UnaryKind kind) {
  auto op = value.getDefiningOp<UnaryOp>();
  return op && op.getKind() == kind ? op.getInput() : nullptr;
}

BinaryOp matchBinary(Value value, BinaryKind kind) {
  auto op = value.getDefiningOp<BinaryOp>();
  return op && op.getKind() == kind ? op : nullptr;
}

Value matchRowReduction(Value value, ReduceKind kind) {
  auto op = value.getDefiningOp<ReduceOp>();
  bool matches = op && op.getKind() == kind && op.getAxes().equals(rankOf(value) - 1);
  return matches ? op.getInput() : nullptr;
}

Value skipBroadcast(Value value) {
  auto op = value.getDefiningOp<BroadcastOp>();
  return op ? op.getInput() : value;
}

Value cloneWith(Builder &b, Operation *op, ValueRange operands, ArrayRef<int64_t> shape) {
  Operation *copy = op->clone();
  copy->setOperands(operands);
  copy->getResult(0).setType(typeOf(op->getResult(0)).clone(shape));
  return b.ops.insert(copy)->getResult(0);
}

Shape swapLastTwo(int64_t rank) {
  auto permutation = llvm::to_vector<4>(llvm::seq(rank));
  std::swap(permutation[rank - 2], permutation[rank - 1]);
  return permutation;
}

bool isClose(double value, double expected) {
  return std::abs(value - expected) <= 5e-4 * std::abs(expected);
}

Product::Product(Value root) { collectFactors(*this, root, /*mayExpand=*/true); }

Value Product::rebuild(Builder &b, Value first, Value second, Value merged) const {
  SmallVector<Value> others = factors;
  others.erase(llvm::find(others, first));
  others.erase(llvm::find(others, second));
  for (Value factor : others)
    merged = b.mul(merged, factor);
  return coefficient == 1 ? merged : b.mul(merged, coefficient);
}

} // namespace neb::simplify
