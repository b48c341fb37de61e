#include "passes/autodiff/Rules.h"

using namespace mlir;

namespace neb {
namespace {

/// For each element, the product of the others that reduce with it.
Value productOfOthers(Builder &b, Value input, ArrayRef<int64_t> axes) {
  Value isZero = b.compare(Predicate::Eq, input, 0);
  Value nonzero = b.select(isZero, 1, input);
  Value zeros = b.convert(isZero, elementTypeOf(input));
  Value otherZeros = b.sub(b.sum(zeros, axes), zeros);
  return b.select(b.compare(Predicate::Gt, otherZeros, 0), 0,
                  b.div(b.reduce(ReduceKind::Prod, nonzero, axes), nonzero));
}

void rule(ReduceOp op, Pullback &p) {
  Value input = op.getInput();
  switch (op.getKind()) {
  case ReduceKind::Sum:
    return p.give(input, p.broadcast(p.gradient, shapeOf(input)));
  case ReduceKind::Prod:
    return p.give(input, p.mul(p.gradient, productOfOthers(p, input, op.getAxes())));
  case ReduceKind::Max:
  case ReduceKind::Min: {
    // The elements that equal the result share its gradient.
    Value won = p.convert(p.compare(Predicate::Eq, input, op), elementTypeOf(input));
    return p.give(input, p.mul(won, p.div(p.gradient, p.sum(won, op.getAxes()))));
  }
  }
}

void rule(CumsumOp op, Pullback &p) {
  p.give(op.getInput(), p.create<CumsumOp>(p.gradient, op.getAxis(), !op.getReverse()));
}

Value swapLastAxes(Builder &b, Value input) {
  auto permutation = llvm::to_vector(llvm::seq(rankOf(input)));
  std::swap(permutation.end()[-1], permutation.end()[-2]);
  return b.transpose(input, permutation);
}

/// Stacks the matrices into one.
Value stacked(Builder &b, Value input) {
  ArrayRef<int64_t> shape = shapeOf(input);
  return b.reshape(input, {ShapedType::getNumElements(shape.drop_back()), shape.back()});
}

/// For C [M, N] = A [M, K] B [K, N] with the gradient g, dA = g B^T and dB = A^T g. An operand that
/// is stored transposed takes the transpose of that: B g^T or g^T A.
void rule(MatmulOp op, Pullback &p) {
  Value lhs = op.getLhs(), rhs = op.getRhs(), g = p.gradient;
  bool transposeLhs = op.getTransposeLhs(), transposeRhs = op.getTransposeRhs();
  bool sharesRhs = rankOf(rhs) < rankOf(lhs);
  // The left operand of each product below is `lhs` or its gradient, row for row.
  auto hinted = [&](Value product) {
    if (op->hasAttr(kZeroTailAttr))
      product.getDefiningOp()->setAttr(kZeroTailAttr, p.ops.getUnitAttr());
    return product;
  };

  if (transposeLhs && !sharesRhs) {
    p.give(lhs, p.matmul(rhs, g, transposeRhs, true));
  } else {
    Value ofLhs = hinted(p.matmul(g, rhs, false, !transposeRhs));
    p.give(lhs, transposeLhs ? swapLastAxes(p, ofLhs) : ofLhs);
  }

  if (sharesRhs) {
    // One product over all rows also sums over the leading axes.
    lhs = stacked(p, std::exchange(transposeLhs, false) ? swapLastAxes(p, lhs) : lhs);
    g = stacked(p, g);
  }
  p.give(rhs, hinted(transposeRhs ? p.matmul(g, lhs, true, transposeLhs)
                                  : p.matmul(lhs, g, !transposeLhs)));
}

} // namespace

void attachReductionRules(MLIRContext &context) {
  attachRule<ReduceOp, rule>(context);
  attachRule<CumsumOp, rule>(context);
  attachRule<MatmulOp, rule>(context);
}

} // namespace neb
