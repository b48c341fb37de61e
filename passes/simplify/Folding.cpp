// Computes at compile time what depends on no input and no weight.
#include "ir/semantics/Evaluate.h"
#include "passes/simplify/Rules.h"

using namespace mlir;

namespace neb::simplify {
namespace {

/// A larger result stays arithmetic: every bucket's program would have to store it.
constexpr int64_t kMostFoldedElements = 4096;
constexpr int64_t kMostEvaluatedElements = int64_t{1} << 24;
/// The positions of a scatter take some thirty tensors of their size to compute.
constexpr int64_t kMostOverwrittenElements = int64_t{1} << 20;

Value foldEmpty(Operation *op, Builder &b) {
  Value result = op->getResult(0);
  return sizeOf(result) == 0 ? b.constant(Tensor(result.getType()).toAttribute()) : nullptr;
}

/// Moving equal elements around gives equal elements, at any size.
Value foldMovedSplat(Operation *op, Builder &b) {
  if (!isa<ReshapeOp, TransposeOp, BroadcastOp, SliceOp, GatherOp>(op) ||
      !matchSplat(op->getOperand(0)))
    return nullptr;
  DenseElementsAttr elements = op->getOperand(0).getDefiningOp<ConstantOp>().getValue();
  return b.constant(elements.resizeSplat(typeOf(op->getResult(0))));
}

Value foldSmall(Operation *op, Builder &b) {
  auto isAtHand = [](Value operand) {
    return operand.getDefiningOp<ConstantOp>() && sizeOf(operand) <= kMostEvaluatedElements;
  };
  // A broadcast is smaller than its result, and tells later rules along which axes it repeats.
  if (!isTensorOp(op) || isa<BroadcastOp>(op) || sizeOf(op->getResult(0)) > kMostFoldedElements ||
      !llvm::all_of(llvm::map_range(op->getOperands(), skipBroadcast), isAtHand) ||
      llvm::any_of(op->getOperands(), [](Value v) { return sizeOf(v) > kMostEvaluatedElements; }))
    return nullptr;
  ConstantEvaluator evaluator;
  const Tensor *result = evaluator.get(op->getResult(0));
  return result ? b.constant(result->toAttribute()) : nullptr;
}

/// The distance between `indices`, if they rise evenly within an axis of `length`.
std::optional<int64_t> findStep(ArrayRef<int64_t> indices, int64_t length) {
  if (llvm::any_of(indices, [&](int64_t index) { return index < 0 || index >= length; }))
    return std::nullopt;
  int64_t step = indices.size() > 1 ? indices[1] - indices[0] : 1;
  for (auto [earlier, later] : llvm::zip(indices, indices.drop_front()))
    if (step < 1 || later - earlier != step)
      return std::nullopt;
  return step;
}

/// Position embeddings are gathered at 0, 1, 2, ..., and so are masks that `vmap` traced.
Value gatherToSlice(GatherOp op, Builder &b) {
  int64_t axis = op.getAxis(), length = shapeOf(op.getInput())[axis];
  int64_t count = sizeOf(op.getIndices());
  ConstantEvaluator evaluator;
  const Tensor *known = count <= length ? evaluator.get(op.getIndices()) : nullptr;
  if (!known)
    return nullptr;
  SmallVector<int64_t> indices = llvm::map_to_vector(
      known->integers, [&](int64_t index) { return index < 0 ? index + length : index; });
  std::optional<int64_t> step = findStep(indices, length);
  if (!step || (op.getPaddingIndex() && llvm::is_contained(indices, *op.getPaddingIndex())))
    return nullptr;
  Shape shape(shapeOf(op.getInput())), starts(shape.size(), 0), steps(shape.size(), 1);
  shape[axis] = count;
  starts[axis] = indices.front();
  steps[axis] = *step;
  return b.reshape(b.slice(op.getInput(), starts, shape, steps), shapeOf(op));
}

/// An assignment to a slice that is the whole tensor, as in `mask[:, :, :, :n] = ...`, is exported
/// as a scatter to every position.
Value dropFullOverwrite(ScatterOp op, Builder &b) {
  int64_t length = shapeOf(op)[op.getAxis()];
  if (op.getKind() != ScatterKind::Replace || sizeOf(op.getIndices()) != length ||
      length > kMostOverwrittenElements)
    return nullptr;
  ConstantEvaluator evaluator;
  const Tensor *known = evaluator.get(op.getIndices());
  return known && findStep(known->integers, length) ? b.reshape(op.getUpdates(), shapeOf(op))
                                                    : nullptr;
}

bool passesThroughFloats(Value value, llvm::DenseSet<Value> &seen) {
  return isFloat(value) || (seen.insert(value).second &&
                            llvm::any_of(value.getDefiningOp()->getOperands(), [&](Value operand) {
                              return passesThroughFloats(operand, seen);
                            }));
}

/// Relative-position buckets truncate a logarithm that is often a whole number, so the last bit of
/// a backend's `log` would move them. They are folded at any size, and stored narrow.
Value foldTruncatedIndices(GatherOp op, Builder &b) {
  Value indices = op.getIndices();
  ConstantEvaluator evaluator;
  llvm::DenseSet<Value> seen;
  if (sizeOf(indices) > kMostEvaluatedElements || !evaluator.isConstant(indices) ||
      !passesThroughFloats(indices, seen) || !evaluator.get(indices))
    return nullptr;
  Tensor folded = *evaluator.get(indices);
  if (llvm::all_of(folded.integers, llvm::isInt<8>))
    folded.type = folded.type.clone(b.ops.getI8Type());
  indices = b.convert(b.constant(folded.toAttribute()), elementTypeOf(indices));
  return cloneWith(b, op, {op.getInput(), indices}, shapeOf(op));
}

/// `f(broadcast(x), broadcast(y))` becomes `broadcast(f(x, y))`. A splat counts as a broadcast.
Value sinkBroadcasts(Operation *op, Builder &b) {
  if (!isElementwise(op))
    return nullptr;
  ArrayRef<int64_t> full = shapeOf(op->getResult(0));
  Shape small(full.size(), 1);
  for (Value operand : op->getOperands())
    if (!matchSplat(operand))
      small = *broadcastShapes(small, shapeOf(skipBroadcast(operand)));
  if (ArrayRef(small) == full)
    return nullptr;
  auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
    if (!matchSplat(operand))
      return b.broadcast(skipBroadcast(operand), small);
    DenseElementsAttr elements = operand.getDefiningOp<ConstantOp>().getValue();
    return b.constant(elements.resizeSplat(typeOf(operand).clone(small)));
  });
  return b.broadcast(cloneWith(b, op, operands, small), full);
}

/// Looks up repeated indices once, as for token types that are all zero.
Value sinkIndexBroadcast(GatherOp op, Builder &b) {
  Value indices = skipBroadcast(op.getIndices());
  if (std::optional<double> index = matchSplat(indices); index && sizeOf(indices) > 1)
    indices = b.splat(Shape(rankOf(indices), 1), elementTypeOf(indices), *index);
  if (indices == op.getIndices())
    return nullptr;
  Shape shape = gatherShape(shapeOf(op.getInput()), shapeOf(indices), op.getAxis());
  return b.broadcast(cloneWith(b, op, {op.getInput(), indices}, shape), shapeOf(op));
}

} // namespace

void addFoldingRules(RuleSet &rules) {
  rules.add(foldEmpty);
  rules.add(foldMovedSplat);
  rules.add(sinkBroadcasts);
  rules.add(foldSmall);
  rules.add(sinkIndexBroadcast);
  rules.add(gatherToSlice);
  rules.add(dropFullOverwrite);
  rules.add(foldTruncatedIndices);
}

} // namespace neb::simplify
