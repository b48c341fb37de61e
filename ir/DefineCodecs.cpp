#include "ir/DefineCodecs.h"

#include "ir/Decompose.h"
#include "support/Packed.h"
#include "support/Random.h"

#include <llvm/ADT/TypeSwitch.h>

#include <bit>
#include <cmath>

using namespace mlir;

namespace neb {
namespace {

using Values = SmallVector<Value, 4>;

Values define(Builder &b, NarrowOp op) {
  auto narrow = cast<FloatType>(elementTypeOf(op));
  double largest = APFloat::getLargest(narrow.getFloatSemantics()).convertToDouble();
  return {b.convert(b.min(b.max(op.getInput(), -largest), largest), narrow)};
}

/// For small blocks, one product with the whole matrix is faster than the butterflies' passes.
Values define(Builder &b, RotateOp op) {
  int64_t size = shapeOf(op).back();
  // Hadamard's matrix, (-1)^popcount(row & column) / sqrt(size), with some rows' signs flipped.
  SmallVector<float> entries;
  for (int64_t row = 0; row < size; ++row)
    for (int64_t column = 0; column < size; ++column) {
      bool odd = std::popcount<uint64_t>(row & column) % 2 == 1;
      bool negative = odd != rotationFlips(op.getInverse() ? column : row);
      entries.push_back((negative ? -1 : 1) / std::sqrt(size));
    }
  Value matrix =
      b.constant(DenseElementsAttr::get(typeOf(op).clone({size, size}), ArrayRef(entries)));
  Value blocks = b.reshape(op.getInput(), {sizeOf(op) / size, size});
  return {b.reshape(b.matmul(blocks, matrix), shapeOf(op))};
}

/// For each element of `like`, where in its step it rounds: a number in [0, 1).
template <typename Op>
Operand buildDither(Builder &b, Op op, Value like) {
  if (!op.getKeys())
    return 0.5;
  Shape shape(rankOf(like), 1);
  shape[0] = shapeOf(like)[0];
  Value key = buildDerivedKey(b, b.reshape(op.getKeys(), shape), static_cast<int>(op.getStream()));
  for (int64_t axis = 1; axis < rankOf(like); ++axis) {
    shape[axis] = shapeOf(like)[axis];
    key = buildDerivedKey(b, key, b.iota(shape, b.ops.getI32Type(), axis));
  }
  return b.mul(b.convert(b.binary(BinaryKind::Shr, key, 8), b.ops.getF32Type()), 0x1p-24);
}

/// codes [..., block] = floor(input / scales [..., 1] - 1/2 + dither)
Values define(Builder &b, QuantizeOp op) {
  Value input = op.getInput();
  Value largest = b.reduce(ReduceKind::Max, b.unary(UnaryKind::Abs, input), -1);
  Value fine = b.mul(largest, op.getStep());
  Value rounder = b.min(b.mul(fine, kScaleRounder), kLargestRounder);
  Value scales = b.sub(b.add(rounder, fine), rounder);
  Value steps = b.add(b.sub(b.div(input, scales), 0.5), buildDither(b, op, input));
  Value codes = b.select(b.compare(Predicate::Gt, scales, 0), b.unary(UnaryKind::Floor, steps), 0);
  return {b.convert(codes, b.ops.getI8Type()), b.convert(scales, b.ops.getBF16Type())};
}

Values define(Builder &b, DequantizeOp op) {
  Type real = b.ops.getF32Type();
  Value steps = b.sub(b.add(b.convert(op.getCodes(), real), 1), buildDither(b, op, op.getCodes()));
  return {b.mul(steps, b.convert(op.getScales(), real))};
}

/// The bf16 in the first two bytes of each row. No op reads bytes as a float, so each byte looks up
/// its own factor of it. A negative byte counts from its table's end, as its unsigned value does.
Value buildScales(Builder &b, Value blocks) {
  SmallVector<float> low, high;
  for (uint32_t byte = 0; byte < 256; ++byte) {
    low.push_back((1 + float(byte % 128) / 128) * (byte < 128 ? 1.0F : 2.0F));
    high.push_back(std::bit_cast<float>(byte << 24));
  }
  auto lookUp = [&](ArrayRef<float> table, int64_t column) {
    auto type = RankedTensorType::get({256}, b.ops.getF32Type());
    return b.gather(b.constant(DenseElementsAttr::get(type, table)),
                    b.convert(b.sliceAxis(blocks, 1, column, 1), b.ops.getI32Type()), 0);
  };
  Value fraction = lookUp(low, 0);
  return b.mul(fraction, lookUp(high, 1));
}

Values define(Builder &b, UnpackOp op) {
  int64_t count = sizeOf(op) / kBlockValues, bytes = blockBytes(int(op.getBits()));
  Value blocks = b.reshape(op.getInput(), {count, bytes});
  Value codes =
      b.convert(b.sliceAxis(blocks, 1, kScaleBytes, bytes - kScaleBytes), b.ops.getI32Type());
  if (op.getBits() == 4) {
    Value high = b.binary(BinaryKind::Shr, codes, 4);
    codes = b.sub(b.binary(BinaryKind::And, b.concat({codes, high}, 1), 15), 8);
  }
  codes = b.convert(codes, b.ops.getF32Type());
  return {
      b.reshape(b.convert(b.mul(codes, buildScales(b, blocks)), elementTypeOf(op)), shapeOf(op))};
}

/// `[..., N]` as `[tokens, N]`.
Value asMatrix(Builder &b, Value tensor) {
  int64_t width = shapeOf(tensor).back();
  return b.reshape(tensor, {sizeOf(tensor) / width, width});
}

Value countTrue(Builder &b, Value mask) { return b.sum(b.convert(mask, b.ops.getI32Type()), -1); }

Value countTrueSoFar(Builder &b, Value mask) {
  return b.create<CumsumOp>(b.convert(mask, b.ops.getI32Type()), 1, /*reverse=*/false);
}

/// Each kept element's position among all values, when each token has `stride` of them.
Value buildSlots(Builder &b, Value kept, int64_t stride) {
  Value first = b.mul(b.iota(shapeOf(kept), b.ops.getI32Type(), 0), static_cast<double>(stride));
  Value own = b.min(b.sub(countTrueSoFar(b, kept), 1), static_cast<double>(stride - 1));
  return b.add(first, b.select(kept, own, static_cast<double>(stride - 1)));
}

/// ceil(kTopMagnitude |x| / max|x|) over each token of [tokens, N]; the top level if not finite.
Value buildMagnitudes(Builder &b, Value input) {
  Value size = b.unary(UnaryKind::Abs, input);
  Value finite = b.compare(Predicate::Le, size, FLT_MAX);
  size = b.select(finite, size, 0);
  Value share = b.div(size, b.max(b.reduce(ReduceKind::Max, size, -1), FLT_MIN));
  Value levels = b.unary(UnaryKind::Ceil, b.mul(share, kTopMagnitude));
  return b.convert(b.select(finite, levels, kTopMagnitude), b.ops.getI32Type());
}

Values define(Builder &b, TopKOp op) {
  Value input = asMatrix(b, op.getInput());
  int64_t tokens = shapeOf(input)[0], count = shapeOf(op.getValues()).back();
  auto wanted = static_cast<double>(count);

  // The least magnitude that is kept, found bit by bit: counting needs no sort, and fuses.
  Value magnitudes = buildMagnitudes(b, input);
  Value least = b.splat({tokens, 1}, b.ops.getI32Type(), 0);
  for (int bit = kMagnitudeBits - 1; bit >= 0; --bit) {
    Value trial = b.add(least, 1 << bit);
    Value reaching = countTrue(b, b.compare(Predicate::Ge, magnitudes, trial));
    least = b.select(b.compare(Predicate::Ge, reaching, wanted), trial, least);
  }
  Value above = b.compare(Predicate::Gt, magnitudes, least);
  Value tied = b.compare(Predicate::Eq, magnitudes, b.max(least, 1));
  Value room = b.sub(wanted, countTrue(b, above));
  Value early = b.compare(Predicate::Le, countTrueSoFar(b, tied), room);
  Value kept = b.binary(BinaryKind::Or, above, b.binary(BinaryKind::And, tied, early));

  // What is not kept goes to one more slot of its token, which is then cut off.
  Value empty = b.splat({tokens * (count + 1)}, b.ops.getF32Type(), 0);
  Value slots = b.scatter(ScatterKind::Replace, empty, buildSlots(b, kept, count + 1), input, 0);
  Value values = b.sliceAxis(b.reshape(slots, {tokens, count + 1}), 1, 0, count);
  return {b.reshape(values, shapeOf(op.getValues())), b.reshape(kept, shapeOf(op.getKept()))};
}

Values define(Builder &b, SpreadOp op) {
  Value kept = asMatrix(b, op.getKept());
  Value values = b.reshape(op.getValues(), {sizeOf(op.getValues())});
  Value taken = b.gather(values, buildSlots(b, kept, shapeOf(op.getValues()).back()), 0);
  return {b.reshape(b.select(kept, taken, 0), shapeOf(op))};
}

} // namespace

bool rotationFlips(int64_t position) { return deriveKey(0, position) >> 31 == 1; }

Values defineCodec(Builder &b, Operation *op) {
  return llvm::TypeSwitch<Operation *, Values>(op)
      .Case<NarrowOp, RotateOp, QuantizeOp, DequantizeOp, UnpackOp, TopKOp, SpreadOp>(
          [&](auto codec) { return define(b, codec); })
      .Default(Values());
}

} // namespace neb
