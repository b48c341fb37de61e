#include "passes/Passes.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_BOUNDINPUTSPASS
#include "passes/Passes.h.inc"

namespace {

/// Whether `op` replaces only a negative marker, as an ONNX loss does with its `ignore_index`.
bool replacesNegative(SelectOp op) {
  auto test = op.getCondition().getDefiningOp<CompareOp>();
  APInt marker;
  return test && llvm::is_contained({Predicate::Eq, Predicate::Ne}, test.getPredicate()) &&
         matchPattern(test.getRhs(), m_ConstantInt(&marker)) && marker.isNegative();
}

/// Lowers the limit of the inputs whose elements `value` holds unchanged.
void bound(Value value, int64_t limit, bool labels) {
  Operation *op = value.getDefiningOp();
  if (!op || isFloat(value) || elementTypeOf(value).isInteger(1))
    return;
  if (auto input = dyn_cast<InputOp>(op))
    input.setLimit(std::min<int64_t>(limit, input.getLimit().value_or(limit)));
  if (auto select = dyn_cast<SelectOp>(op); select && replacesNegative(select))
    for (Value operand : op->getOperands().drop_front())
      bound(operand, limit, labels);
  // A slice of ids may be one of several columns, each with a table of its own. One of labels is
  // their shift.
  if (isa<SliceOp>(op) ? labels : isView(op) || isa<ConvertOp, ConcatOp>(op))
    for (Value operand : op->getOperands())
      bound(operand, limit, labels);
}

struct BoundInputs : impl::BoundInputsPassBase<BoundInputs> {
  void runOnOperation() override {
    getOperation().walk([](Operation *op) {
      if (auto gather = dyn_cast<GatherOp>(op))
        bound(gather.getIndices(), shapeOf(gather.getInput())[gather.getAxis()], /*labels=*/false);
      if (auto loss = dyn_cast<CrossEntropyOp>(op))
        bound(loss.getLabels(), shapeOf(loss.getLogits()).back(), /*labels=*/true);
    });
  }
};

} // namespace
} // namespace neb
