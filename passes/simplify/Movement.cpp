// Merges the ops that only move elements, and takes them out of the way of matrix products.
//
//   %t = transpose %w; %y = matmul %x, %t   =>   %y = matmul %x, %w {transpose_rhs}
#include "passes/simplify/Rules.h"

using namespace mlir;

namespace neb::simplify {
namespace {

Value dropIdleMovement(Operation *op, Builder &b) {
  if (auto transpose = dyn_cast<TransposeOp>(op))
    return llvm::is_sorted(transpose.getPermutation()) ? transpose.getInput() : nullptr;
  bool isIdle = isa<ReshapeOp, BroadcastOp, SliceOp, PadOp>(op) &&
                op->getOperand(0).getType() == op->getResult(0).getType();
  return isIdle ? op->getOperand(0) : nullptr;
}

Value mergeReshapes(ReshapeOp op, Builder &b) {
  auto earlier = op.getInput().getDefiningOp<ReshapeOp>();
  return earlier ? b.reshape(earlier.getInput(), shapeOf(op)) : nullptr;
}

Value mergeTransposes(TransposeOp op, Builder &b) {
  auto earlier = op.getInput().getDefiningOp<TransposeOp>();
  if (!earlier)
    return nullptr;
  return b.transpose(earlier.getInput(),
                     llvm::map_to_vector(op.getPermutation(), [&](int64_t axis) {
                       return earlier.getPermutation()[axis];
                     }));
}

Value mergeBroadcasts(BroadcastOp op, Builder &b) {
  auto earlier = op.getInput().getDefiningOp<BroadcastOp>();
  return earlier ? b.broadcast(earlier.getInput(), shapeOf(op)) : nullptr;
}

Value mergeSlices(SliceOp op, Builder &b) {
  auto earlier = op.getInput().getDefiningOp<SliceOp>();
  if (!earlier)
    return nullptr;
  Shape starts(earlier.getStarts()), steps(earlier.getSteps());
  for (auto [start, step, laterStart, laterStep] :
       llvm::zip(starts, steps, op.getStarts(), op.getSteps())) {
    start += laterStart * step;
    step *= laterStep;
  }
  return b.slice(earlier.getInput(), starts, shapeOf(op), steps);
}

Value dropEmptyParts(ConcatOp op, Builder &b) {
  auto parts = llvm::filter_to_vector(op.getInputs(), [](Value part) { return sizeOf(part) > 0; });
  bool shrinks = parts.size() == 1 || parts.size() < op.getInputs().size();
  return shrinks ? b.concat(parts, op.getAxis()) : nullptr;
}

/// A reshape maps runs of its input's axes to runs of its result's. A run along which a broadcast
/// only repeats can be repeated after the reshape instead.
Value reshapeBeforeBroadcast(ReshapeOp op, Builder &b) {
  auto broadcast = op.getInput().getDefiningOp<BroadcastOp>();
  if (!broadcast)
    return nullptr;
  ArrayRef<int64_t> source = shapeOf(broadcast.getInput());
  Shape from(shapeOf(broadcast)), to(shapeOf(op));
  for (size_t fromEnd = 0, toEnd = 0; fromEnd < from.size();) {
    size_t fromStart = fromEnd, toStart = toEnd;
    int64_t fromCount = from[fromEnd++], toCount = 1;
    while (fromCount != toCount) {
      if (fromCount < toCount)
        fromCount *= from[fromEnd++];
      else
        toCount *= to[toEnd++];
    }
    if (ShapedType::getNumElements(source.slice(fromStart, fromEnd - fromStart)) == 1) {
      std::fill(from.begin() + fromStart, from.begin() + fromEnd, 1);
      std::fill(to.begin() + toStart, to.begin() + toEnd, 1);
    }
  }
  if (ArrayRef(to) == shapeOf(op))
    return nullptr;
  return b.broadcast(b.reshape(b.broadcast(broadcast.getInput(), from), to), shapeOf(op));
}

Value transposeBeforeBroadcast(TransposeOp op, Builder &b) {
  auto broadcast = op.getInput().getDefiningOp<BroadcastOp>();
  if (!broadcast)
    return nullptr;
  return b.broadcast(b.transpose(broadcast.getInput(), op.getPermutation()), shapeOf(op));
}

Value sliceBeforeBroadcast(SliceOp op, Builder &b) {
  auto broadcast = op.getInput().getDefiningOp<BroadcastOp>();
  if (!broadcast)
    return nullptr;
  Shape starts(op.getStarts()), shape(shapeOf(op));
  for (auto [start, size, source] : llvm::zip(starts, shape, shapeOf(broadcast.getInput()))) {
    start = source == 1 ? 0 : start;
    size = source == 1 ? 1 : size;
  }
  return b.broadcast(b.slice(broadcast.getInput(), starts, shape, op.getSteps()), shapeOf(op));
}

/// What `value` is a transpose of in its last two axes alone, or null.
Value matchMatrixTranspose(Value value) {
  auto op = value.getDefiningOp<TransposeOp>();
  bool matches = op && rankOf(value) >= 2 && op.getPermutation().equals(swapLastTwo(rankOf(value)));
  return matches ? op.getInput() : nullptr;
}

/// Regrouping the leading axes commutes with transposing the matrices. PyTorch's exporter puts
/// attention's transposed keys between two such reshapes, which this lets merge.
Value reshapeBeforeMatrixTranspose(ReshapeOp op, Builder &b) {
  Value matrices = matchMatrixTranspose(op.getInput());
  Shape shape(shapeOf(op));
  if (!matrices || !matrices.getDefiningOp<ReshapeOp>() ||
      shapeOf(op).take_back(2) != shapeOf(op.getInput()).take_back(2))
    return nullptr;
  std::swap(shape.end()[-2], shape.end()[-1]);
  return b.transpose(b.reshape(matrices, shape), swapLastTwo(shape.size()));
}

Value absorbTransposes(MatmulOp op, Builder &b) {
  Value lhs = matchMatrixTranspose(op.getLhs()), rhs = matchMatrixTranspose(op.getRhs());
  if (!lhs && !rhs)
    return nullptr;
  return b.matmul(lhs ? lhs : op.getLhs(), rhs ? rhs : op.getRhs(),
                  op.getTransposeLhs() != static_cast<bool>(lhs),
                  op.getTransposeRhs() != static_cast<bool>(rhs));
}

/// `Gemm` takes matrices, so exporters flatten `[B, S, K]` before it and restore the axes after
/// its bias. This keeps them throughout: a cut between clouds then still sees rows and tokens.
Value liftFlatProduct(ReshapeOp op, Builder &b) {
  Value flat = op.getInput(), bias;
  ArrayRef<int64_t> shape = shapeOf(op);
  if (rankOf(flat) != 2 || shape.size() <= 2 || shape.back() != shapeOf(flat).back() ||
      !flat.hasOneUse())
    return nullptr;
  if (BinaryOp add = matchBinary(flat, BinaryKind::Add))
    for (auto [product, other] : eitherOrder(add))
      if (product.getDefiningOp<MatmulOp>() && shapeOf(skipBroadcast(other)).front() == 1)
        std::tie(flat, bias) = std::pair(product, skipBroadcast(other));
  auto matmul = flat.getDefiningOp<MatmulOp>();
  if (!matmul || matmul.getTransposeLhs() || !flat.hasOneUse())
    return nullptr;

  Shape lifted(shape);
  lifted.back() = shapeOf(matmul.getLhs()).back();
  Value result = cloneWith(b, matmul, {b.reshape(matmul.getLhs(), lifted), matmul.getRhs()}, shape);
  Builder biasing(b.ops, op.getInput().getLoc());
  return bias ? biasing.add(result, bias) : result;
}

} // namespace

void addMovementRules(RuleSet &rules) {
  rules.add(dropIdleMovement);
  rules.add(mergeReshapes);
  rules.add(mergeTransposes);
  rules.add(mergeBroadcasts);
  rules.add(mergeSlices);
  rules.add(dropEmptyParts);
  rules.add(reshapeBeforeBroadcast);
  rules.add(transposeBeforeBroadcast);
  rules.add(sliceBeforeBroadcast);
  rules.add(reshapeBeforeMatrixTranspose);
  rules.add(absorbTransposes);
  rules.add(liftFlatProduct);
}

} // namespace neb::simplify
