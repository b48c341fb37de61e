// Raises the product of each row with a matrix of its own, which it has looked up among the
// experts'. As written, that would copy a whole matrix for each row.
//
//   %w = gather %experts, %choices
//   %y = matmul %w, %x : [M, N, K] x [M, K, 1]   =>   %y = routed_matmul %x, %experts, %choices
#include "passes/simplify/Rules.h"

using namespace mlir;

namespace neb::simplify {
namespace {

/// The lookup that gives `matrices`, if each is one of a stack.
GatherOp matchChosen(Value matrices) {
  auto gather = matrices.getDefiningOp<GatherOp>();
  bool fits = gather && gather.getAxis() == 0 && rankOf(gather.getInput()) == 3 &&
              rankOf(matrices) > 2 && sizeOf(matrices) > 0 && !gather.getPaddingIndex();
  return fits ? gather : nullptr;
}

Value raiseRouted(MatmulOp op, Builder &b) {
  ArrayRef<int64_t> shape = shapeOf(op);
  GatherOp chosen = shape.end()[-2] == 1 ? matchChosen(op.getRhs()) : nullptr;
  Value rows = op.getLhs();
  bool isTransposed = op.getTransposeRhs();
  if (!chosen) {
    chosen = shape.back() == 1 && rankOf(op.getRhs()) > 2 ? matchChosen(op.getLhs()) : nullptr;
    rows = op.getRhs();
    isTransposed = !op.getTransposeLhs();
  }
  if (!chosen)
    return nullptr;
  int64_t count = sizeOf(chosen.getIndices());
  Value product = b.routedMatmul(b.reshape(rows, {count, sizeOf(rows) / count}), chosen.getInput(),
                                 b.reshape(chosen.getIndices(), count), isTransposed);
  return b.reshape(product, shape);
}

} // namespace

void addRoutingRules(RuleSet &rules) { rules.add(raiseRouted); }

} // namespace neb::simplify
