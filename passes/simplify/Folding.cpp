// Computes at compile time what depends on no input and no weight.
//
//   %i = iota : 3; %y = gather %table, %i   =>   %y = slice %table : 3xN
//   %b = broadcast %x; %y = exp %b          =>   %e = exp %x; %y = broadcast %e
#include "passes/simplify/ElementFacts.h"
#include "passes/simplify/Rules.h"

#include <llvm/ADT/SetVector.h>

using namespace mlir;

namespace neb::simplify {
namespace {

/// A larger result stays arithmetic: every bucket's program would have to store it.
constexpr int64_t kMostFoldedElements = 4096;
constexpr int64_t kMostEvaluatedElements = int64_t{1} << 24;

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

/// The check of a large constant's indices asks for the extremes of those that are out of bounds.
Value foldUniformExtreme(ReduceOp op, Builder &b) {
  ElementFacts facts;
  bool isExtreme = op.getKind() == ReduceKind::Max || op.getKind() == ReduceKind::Min;
  if (!isExtreme || sizeOf(op.getInput()) == 0 || !facts.isConstant(op))
    return nullptr;
  std::optional<double> number = facts.uniform(op.getInput(), kEverywhere);
  return number ? b.splatLike(op, *number) : nullptr;
}

struct Progression {
  int64_t first, step, last;
};

/// What `indices` name in row-major order, if they rise evenly within an axis of `length`.
std::optional<Progression> findProgression(Value indices, int64_t length) {
  int64_t count = sizeOf(indices);
  std::optional<Affine> form = count <= length ? ElementFacts().affine(indices) : std::nullopt;
  form = form ? form->reshaped(shapeOf(indices), count) : std::nullopt;
  if (!form)
    return std::nullopt;
  int64_t first = static_cast<int64_t>(form->first) + (form->first < 0 ? length : 0);
  int64_t step = count == 1 ? 1 : static_cast<int64_t>(form->steps.front());
  int64_t last = first + step * (count - 1);
  if (first < 0 || step < 1 || last >= length)
    return std::nullopt;
  return Progression{first, step, last};
}

/// Position embeddings are gathered at 0, 1, 2, ..., and so are masks that `vmap` traced.
Value gatherToSlice(GatherOp op, Builder &b) {
  int64_t axis = op.getAxis();
  std::optional<Progression> taken = findProgression(op.getIndices(), shapeOf(op.getInput())[axis]);
  if (!taken)
    return nullptr;
  auto [first, step, last] = *taken;
  if (std::optional<int64_t> padding = op.getPaddingIndex();
      padding >= first && padding <= last && (*padding - first) % step == 0)
    return nullptr;
  Shape shape(shapeOf(op.getInput())), starts(shape.size(), 0), steps(shape.size(), 1);
  shape[axis] = sizeOf(op.getIndices());
  starts[axis] = first;
  steps[axis] = step;
  return b.reshape(b.slice(op.getInput(), starts, shape, steps), shapeOf(op));
}

/// An assignment to a slice that is the whole tensor, as in `mask[:, :, :, :n] = ...`, is exported
/// as a scatter to every position.
Value dropFullOverwrite(ScatterOp op, Builder &b) {
  int64_t length = shapeOf(op)[op.getAxis()];
  bool applies = op.getKind() == ScatterKind::Replace && sizeOf(op.getIndices()) == length &&
                 findProgression(op.getIndices(), length);
  return applies ? b.reshape(op.getUpdates(), shapeOf(op)) : nullptr;
}

bool passesThroughFloats(Value value, llvm::DenseSet<Value> &seen) {
  return isFloat(value) || (seen.insert(value).second &&
                            llvm::any_of(value.getDefiningOp()->getOperands(), [&](Value operand) {
                              return passesThroughFloats(operand, seen);
                            }));
}

/// `values`, which elementwise ops compute from the difference of two positions, as a lookup in a
/// table with an entry for each difference. Null if they are computed otherwise.
Value tabulate(Value values, Builder &b) {
  auto isInner = [](Value value) {
    return isElementwise(value.getDefiningOp()) &&
           !llvm::any_of(value.getDefiningOp()->getOperands(),
                         [](Value operand) { return operand.getDefiningOp<BroadcastOp>(); });
  };
  llvm::SetVector<Value> chain;
  chain.insert(values);
  Value source;
  for (size_t i = 0; i < chain.size(); ++i)
    if (isInner(chain[i]))
      chain.insert_range(chain[i].getDefiningOp()->getOperands());
    else if (!matchSplat(chain[i]) && std::exchange(source, chain[i]))
      return nullptr;
  std::optional<Affine> form = source ? ElementFacts().affine(source) : std::nullopt;
  if (!form || !elementTypeOf(source).isInteger(64) || source.getDefiningOp<ConstantOp>())
    return nullptr;
  auto [least, most] = form->extremes(shapeOf(source), kEverywhere);
  auto entries = static_cast<int64_t>(most - least) + 1;
  if (entries >= std::min(sizeOf(values), kMostEvaluatedElements))
    return nullptr;

  // The same ops over the differences, in a block that is thrown away.
  Block scratch;
  OpBuilder ops(values.getContext());
  ops.setInsertionPointToEnd(&scratch);
  Builder aside(ops, b.loc);
  llvm::DenseMap<Value, Value> copies;
  copies[source] = aside.add(aside.iota(entries, elementTypeOf(source), 0), least);
  auto ordered = chain.takeVector();
  llvm::sort(ordered, [](Value first, Value second) {
    return first.getDefiningOp()->isBeforeInBlock(second.getDefiningOp());
  });
  for (Value value : ordered) {
    Operation *op = value.getDefiningOp();
    auto operands =
        llvm::map_to_vector(op->getOperands(), [&](Value v) { return copies.lookup(v); });
    if (auto splat = dyn_cast<ConstantOp>(op))
      copies[value] = aside.constant(
          DenseElementsAttr(splat.getValue()).resizeSplat(typeOf(value).clone({entries})));
    else if (value != source)
      copies[value] = cloneWith(aside, op, operands, entries);
  }
  Value table = b.constant(ConstantEvaluator().get(copies[values])->toAttribute());
  return b.gather(table, b.sub(source, least), 0);
}

/// Relative-position buckets truncate a logarithm that is often a whole number, so the last bit of
/// a backend's `log` would move them. They are folded into a table, or else whole and stored
/// narrow.
Value foldTruncatedIndices(GatherOp op, Builder &b) {
  Value indices = op.getIndices();
  ConstantEvaluator evaluator;
  llvm::DenseSet<Value> seen;
  if (!evaluator.isConstant(indices) || !passesThroughFloats(indices, seen))
    return nullptr;
  if (Value lookedUp = tabulate(indices, b))
    return cloneWith(b, op, {op.getInput(), lookedUp}, shapeOf(op));
  if (sizeOf(indices) > kMostEvaluatedElements || !evaluator.get(indices))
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
  rules.add(foldUniformExtreme);
  rules.add(sinkIndexBroadcast);
  rules.add(gatherToSlice);
  rules.add(dropFullOverwrite);
  rules.add(foldTruncatedIndices);
}

} // namespace neb::simplify
