#include "ir/Builder.h"
#include "passes/Passes.h"
#include "passes/analysis/Provenance.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_HOISTSLICESPASS
#include "passes/Passes.h.inc"

namespace {

/// The first `size` indices of one axis. Dropout and causal attention depend on an element's index,
/// and a prefix leaves every index as it was.
struct Prefix {
  int64_t axis, size;

  bool operator==(const Prefix &) const = default;
};

std::optional<Prefix> prefixTakenBy(Operation *op) {
  auto slice = dyn_cast<SliceOp>(op);
  if (!slice || llvm::any_of(slice.getStarts(), [](int64_t start) { return start != 0; }) ||
      llvm::any_of(slice.getSteps(), [](int64_t step) { return step != 1; }))
    return std::nullopt;
  std::optional<Prefix> prefix;
  for (auto [axis, whole, part] : llvm::enumerate(shapeOf(slice.getInput()), shapeOf(slice)))
    if (whole != part && std::exchange(prefix, Prefix{static_cast<int64_t>(axis), part}))
      return std::nullopt;
  return prefix;
}

/// For each operand, the axis that the result's `axis` follows, or `kWhole`.
using OperandAxes = SmallVector<int64_t>;
constexpr int64_t kWhole = -1;

std::optional<OperandAxes> followReshape(ReshapeOp op, int64_t axis) {
  ArrayRef<int64_t> from = shapeOf(op.getInput()), to = shapeOf(op);
  for (auto [candidate, size] : llvm::enumerate(from))
    if (size == to[axis] && ShapedType::getNumElements(from.take_front(candidate)) ==
                                ShapedType::getNumElements(to.take_front(axis)))
      return OperandAxes{static_cast<int64_t>(candidate)};
  return std::nullopt;
}

std::optional<OperandAxes> followAxis(Operation *op, int64_t axis) {
  int64_t last = rankOf(op->getResult(0)) - 1;
  OperandAxes all(op->getNumOperands(), axis), first(op->getNumOperands(), kWhole);
  first[0] = axis;
  if (isa<UnaryOp, BinaryOp, CompareOp, SelectOp, ConvertOp, GeluOp, SiluOp>(op) ||
      (isa<RotaryOp>(op) && axis != last))
    return all;
  if ((isa<SoftmaxOp, LayerNormOp, RmsNormOp>(op) && axis != last) ||
      (isa<DropoutOp>(op) && axis != 0))
    return first;
  if (auto product = dyn_cast<MatmulOp>(op);
      product && axis == last - 1 && !product.getTransposeLhs())
    return first;
  if (auto attention = dyn_cast<AttentionOp>(op); attention && axis == 2) {
    if (attention.getBias())
      first[attention.getBiasMutable().begin()->getOperandNumber()] = axis;
    return first;
  }
  if (auto transpose = dyn_cast<TransposeOp>(op))
    return OperandAxes{transpose.getPermutation()[axis]};
  if (auto reshape = dyn_cast<ReshapeOp>(op))
    return followReshape(reshape, axis);
  return std::nullopt;
}

Value takePrefix(Builder &b, Value value, Prefix prefix) {
  Shape shape(shapeOf(value));
  shape[prefix.axis] = prefix.size;
  if (auto broadcast = value.getDefiningOp<BroadcastOp>();
      broadcast && shapeOf(broadcast.getInput())[prefix.axis] == 1)
    return b.broadcast(broadcast.getInput(), shape);
  if (SplatElementsAttr splat; matchPattern(value, m_Constant(&splat)))
    return b.constant(splat.resizeSplat(typeOf(value).clone(shape)));
  return b.sliceAxis(value, prefix.axis, 0, prefix.size);
}

/// Shrinks `op` in place if all its users take the same prefix of its result.
void shrink(Operation *op) {
  std::optional<Prefix> prefix = prefixTakenBy(*op->user_begin());
  if (!prefix ||
      llvm::any_of(op->getUsers(), [&](Operation *user) { return prefixTakenBy(user) != prefix; }))
    return;
  std::optional<OperandAxes> axes = followAxis(op, prefix->axis);
  if (!axes)
    return;

  OpBuilder ops(op);
  Builder b(ops, op->getLoc());
  for (auto [operand, axis] : llvm::zip(op->getOpOperands(), *axes))
    if (axis != kWhole)
      operand.set(takePrefix(b, operand.get(), {axis, prefix->size}));
  for (Operation *slice : llvm::to_vector(op->getUsers())) {
    op->getResult(0).setType(slice->getResult(0).getType());
    slice->replaceAllUsesWith(op);
    slice->erase();
  }
}

struct HoistSlices : impl::HoistSlicesPassBase<HoistSlices> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    for (GraphOp graph : getOperation().getOps<GraphOp>()) {
      Provenance provenance(graph, symbols);
      // Users come first, so one walk carries a slice as far up as it goes.
      auto activations = llvm::filter_to_vector(
          llvm::make_pointer_range(llvm::reverse(*graph.getBody())), [&](Operation *op) {
            return op->getNumResults() == 1 && op->getNumOperands() > 0 && !isa<SliceOp>(op) &&
                   provenance[op->getResult(0)].data;
          });
      for (Operation *op : activations)
        if (!op->use_empty())
          shrink(op);
      eraseDeadOps(*graph.getBody());
    }
  }
};

} // namespace
} // namespace neb
