// Raises rotary position embedding, and moves it to where its input lies in order.
//
//   %turned = concat (neg %x[half:]), %x[:half]
//   %y = %x * %cos + %turned * %sin               =>   %y = rotary %x, %cos, %sin
#include "passes/simplify/Rules.h"

using namespace mlir;

namespace neb::simplify {
namespace {

/// Whether `part` is that half of the last axis of `whole`, which may be a slice itself.
bool isHalfOf(Value part, Value whole, int64_t index) {
  auto slice = part ? part.getDefiningOp<SliceOp>() : SliceOp();
  if (!slice)
    return false;
  Shape shape(shapeOf(whole)), starts(shape.size(), 0);
  if (auto outer = whole.getDefiningOp<SliceOp>(); outer && slice.getInput() != whole) {
    if (outer.getSteps() != slice.getSteps())
      return false;
    starts.assign(outer.getStarts().begin(), outer.getStarts().end());
    whole = outer.getInput();
  }
  shape.back() /= 2;
  starts.back() += index * shape.back();
  return slice.getInput() == whole && shapeOf(part).equals(shape) &&
         slice.getStarts().equals(starts) &&
         llvm::all_of(slice.getSteps(), [](int64_t step) { return step == 1; });
}

bool isQuarterTurnOf(Value turned, Value input) {
  auto concat = turned.getDefiningOp<ConcatOp>();
  return concat && concat.getInputs().size() == 2 && concat.getAxis() == rankOf(turned) - 1 &&
         isHalfOf(matchUnary(concat.getInputs()[0], UnaryKind::Neg), input, 1) &&
         isHalfOf(concat.getInputs()[1], input, 0);
}

Value raiseRotary(BinaryOp op, Builder &b) {
  if (op.getKind() != BinaryKind::Add || !isFloat(op))
    return nullptr;
  for (auto [first, second] : eitherOrder(op)) {
    BinaryOp straight = matchBinary(first, BinaryKind::Mul);
    BinaryOp across = matchBinary(second, BinaryKind::Mul);
    if (!straight || !across)
      continue;
    for (auto [input, cos] : eitherOrder(straight))
      for (auto [turned, sin] : eitherOrder(across))
        if (isQuarterTurnOf(turned, input))
          return b.create<RotaryOp>(input, cos, sin, /*transposed=*/false);
  }
  return nullptr;
}

/// Models put the heads before the positions first. Attention reads either order in place, so with
/// the transpose last, neither the result nor its gradient is ever copied into the other one.
Value rotateBeforeTranspose(RotaryOp op, Builder &b) {
  auto transpose = op.getInput().getDefiningOp<TransposeOp>();
  if (!transpose || transpose.getPermutation().back() != rankOf(op) - 1)
    return nullptr;
  Shape back = inversePermutation(transpose.getPermutation());
  Value cos = b.transpose(op.getCos(), back), sin = b.transpose(op.getSin(), back);
  return b.transpose(b.create<RotaryOp>(transpose.getInput(), cos, sin, op.getTransposed()),
                     transpose.getPermutation());
}

} // namespace

void addRotaryRules(RuleSet &rules) {
  rules.add(raiseRotary);
  rules.add(rotateBeforeTranspose);
}

} // namespace neb::simplify
