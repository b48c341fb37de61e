#include "passes/inputs/AddedPadding.h"

using namespace mlir;

namespace neb {
namespace {

Value anyOf(Builder &b, Value first, Value second) {
  if (first && second)
    return b.binary(BinaryKind::Or, first, second);
  return first ? first : second;
}

/// Applies an op that only moves elements to flags in place of its first operands.
Value moveAlike(Builder &b, Operation *op, ValueRange flags) {
  Operation *copy = b.ops.clone(*op);
  copy->setDiscardableAttrs(ArrayRef<NamedAttribute>());
  copy->setOperands(0, flags.size(), flags);
  copy->getResult(0).setType(typeOf(op->getResult(0)).clone(b.ops.getI1Type()));
  return copy->getResult(0);
}

} // namespace

Value AddedPadding::in(Value value) {
  if (auto found = known.find(value); found != known.end())
    return found->second;
  OpBuilder ops(value.getContext());
  ops.setInsertionPointAfterValue(value);
  Builder b(ops, value.getLoc());
  // An op's flags must follow its operands' flags, and those stand before the op itself.
  Value flags = build(b, value.getDefiningOp());
  return known[value] = flags;
}

Value AddedPadding::inInput(Builder &b, InputOp input) const {
  StoredAttr stored = input.getStored(mode);
  ArrayRef<int64_t> shape = shapeOf(input);
  Value flags;
  for (size_t axis = 1; stored && axis < shape.size(); ++axis)
    if (int64_t size = stored.getShape()[axis]; size < shape[axis])
      flags = anyOf(b, flags,
                    b.compare(Predicate::Ge, b.iota(shape, b.ops.getI32Type(), axis),
                              static_cast<double>(size)));
  return flags;
}

Value AddedPadding::build(Builder &b, Operation *op) {
  ArrayRef<int64_t> shape = shapeOf(op->getResult(0));
  return llvm::TypeSwitch<Operation *, Value>(op)
      .Case([&](InputOp input) { return inInput(b, input); })
      .Case<UnaryOp, BinaryOp, CompareOp, SelectOp, ConvertOp, CumsumOp>([&](auto) {
        Value flags;
        for (Value operand : op->getOperands())
          flags = anyOf(b, flags, in(operand));
        return flags;
      })
      .Case<ReshapeOp, TransposeOp, BroadcastOp, SliceOp, PadOp>([&](auto) {
        Value flags = in(op->getOperand(0));
        return flags ? moveAlike(b, op, flags) : Value();
      })
      .Case([&](ConcatOp concat) {
        if (llvm::none_of(concat.getInputs(), [&](Value part) { return bool(in(part)); }))
          return Value();
        return moveAlike(b, op, llvm::map_to_vector(concat.getInputs(), [&](Value part) {
                           return in(part) ? in(part)
                                           : b.splat(shapeOf(part), b.ops.getI1Type(), 0);
                         }));
      })
      .Case([&](GatherOp gather) {
        Value taken = in(gather.getInput()), named = in(gather.getIndices());
        if (named) {
          Shape spread(shape.size(), 1);
          llvm::copy(shapeOf(named), spread.begin() + gather.getAxis());
          named = b.broadcast(b.reshape(named, spread), shape);
        }
        return anyOf(b, taken ? moveAlike(b, op, taken) : Value(), named);
      })
      .Case([&](ReduceOp reduce) {
        // A sum along a row is real even if some of its terms are padding.
        Value flags = in(reduce.getInput());
        if (!flags)
          return flags;
        Value all =
            b.reduce(ReduceKind::Min, b.convert(flags, b.ops.getI32Type()), reduce.getAxes());
        return b.convert(all, b.ops.getI1Type());
      })
      .Default(Value());
}

} // namespace neb
