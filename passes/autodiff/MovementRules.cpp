#include "passes/autodiff/Rules.h"

#include <mlir/Dialect/Utils/IndexingUtils.h>

using namespace mlir;

namespace neb {
namespace {

void rule(ReshapeOp op, Pullback &p) {
  p.give(op.getInput(), p.reshape(p.gradient, shapeOf(op.getInput())));
}

void rule(TransposeOp op, Pullback &p) {
  p.give(op.getInput(), p.transpose(p.gradient, invertPermutationVector(op.getPermutation())));
}

void rule(BroadcastOp op, Pullback &p) {
  p.give(op.getInput(), p.sumTo(p.gradient, shapeOf(op.getInput())));
}

void rule(SliceOp op, Pullback &p) {
  p.give(op.getInput(), p.pad(p.gradient, op.getStarts(), shapeOf(op.getInput()), op.getSteps()));
}

void rule(PadOp op, Pullback &p) {
  p.give(op.getInput(), p.slice(p.gradient, op.getStarts(), shapeOf(op.getInput()), op.getSteps()));
}

void rule(ConcatOp op, Pullback &p) {
  int64_t start = 0;
  for (Value input : op.getInputs()) {
    int64_t size = shapeOf(input)[op.getAxis()];
    p.give(input, p.sliceAxis(p.gradient, op.getAxis(), start, size));
    start += size;
  }
}

void rule(GatherOp op, Pullback &p) {
  Value table = op.getInput(), indices = op.getIndices(), updates = p.gradient;
  if (std::optional<int64_t> padding = op.getPaddingIndex()) {
    Shape aligned = gatherShape(Shape(rankOf(table), 1), shapeOf(indices), op.getAxis());
    Value isPadding = p.compare(Predicate::Eq, indices, static_cast<double>(*padding));
    updates = p.select(p.reshape(isPadding, aligned), 0, updates);
  }
  p.give(table, p.scatter(ScatterKind::Add, p.splatLike(table, 0), indices, updates, op.getAxis()));
}

void rule(ScatterOp op, Pullback &p) {
  Value input = op.getInput(), updates = op.getUpdates(), g = p.gradient;
  auto take = [&](Value from) { return p.gather(from, op.getIndices(), op.getAxis()); };
  auto put = [&](ScatterKind kind, Value into, Value slices) {
    return p.scatter(kind, into, op.getIndices(), slices, op.getAxis());
  };
  switch (op.getKind()) {
  case ScatterKind::Add:
    p.give(input, g);
    return p.give(updates, take(g));
  case ScatterKind::Replace:
    // As in ONNX and PyTorch, an index should not occur twice.
    p.give(input, put(ScatterKind::Replace, g, p.splatLike(updates, 0)));
    return p.give(updates, take(g));
  case ScatterKind::Max:
  case ScatterKind::Min: {
    // The elements that equal the result share its gradient.
    Value inputWon = p.convert(p.compare(Predicate::Eq, input, op), elementTypeOf(g));
    Value updateWon = p.convert(p.compare(Predicate::Eq, updates, take(op)), elementTypeOf(g));
    Value share = p.div(g, put(ScatterKind::Add, inputWon, updateWon));
    p.give(input, p.mul(share, inputWon));
    return p.give(updates, p.mul(take(share), updateWon));
  }
  case ScatterKind::Mul:
    if (p.needs(updates))
      return p.refuse("the updates of a multiplying scatter");
    return p.give(input, put(ScatterKind::Mul, g, updates));
  }
}

} // namespace

void attachMovementRules(MLIRContext &context) {
  attachRule<ReshapeOp, rule>(context);
  attachRule<TransposeOp, rule>(context);
  attachRule<BroadcastOp, rule>(context);
  attachRule<SliceOp, rule>(context);
  attachRule<PadOp, rule>(context);
  attachRule<ConcatOp, rule>(context);
  attachRule<GatherOp, rule>(context);
  attachRule<ScatterOp, rule>(context);
}

} // namespace neb
