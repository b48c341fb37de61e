#include "passes/compress/Channel.h"

#include "passes/compress/Codecs.h"
#include "support/Random.h"

using namespace mlir;

namespace neb {
namespace {

RankedTensorType withWidth(Value like, int64_t width) {
  Shape shape(shapeOf(like));
  shape.back() = width;
  return typeOf(like).clone(shape);
}

Delivery sendNarrowed(const Channel &channel, Value tensor, Type narrow) {
  Builder &b = channel.sender.b;
  Value narrowed = b.create<NarrowOp>(typeOf(tensor).clone(narrow), tensor);
  Value error = buildSumOfSquares(b, b.sub(b.convert(narrowed, elementTypeOf(tensor)), tensor));
  return {channel.receiver.b.convert(channel.send(narrowed), elementTypeOf(tensor)), error};
}

Delivery sendQuantized(const Channel &channel, Value tensor, int bits) {
  int64_t width = shapeOf(tensor).back(), size = blockSizeFor(width);
  Shape padded(shapeOf(tensor)), blocked(shapeOf(tensor));
  padded.back() = llvm::alignTo(width, size);
  blocked.back() = padded.back() / size;
  blocked.push_back(size);

  Builder &b = channel.sender.b;
  Value blocks = b.reshape(b.pad(tensor, Shape(padded.size(), 0), padded), blocked);
  Value rotated = b.create<RotateOp>(blocks, /*inverse=*/false);
  Value step = channel.step ? channel.step : b.splat({}, b.ops.getF32Type(), quantizerStep(bits));
  auto quantized = b.create<QuantizeOp>(typeOf(blocks).clone(b.ops.getI8Type()),
                                        withWidth(blocks, 1).clone(b.ops.getBF16Type()), rotated,
                                        step, channel.sender.keys, channel.stream);
  auto dequantize = [&](const ChannelEnd &end, Value codes, Value scales) -> Value {
    return end.b.create<DequantizeOp>(blocks.getType(), codes, scales, end.keys, channel.stream);
  };
  // Rotation keeps lengths, so the error is measured without turning back.
  Value echo = dequantize(channel.sender, quantized.getCodes(), quantized.getScales());
  Value error = buildSumOfSquares(b, b.sub(echo, rotated));

  Value codes = channel.send(quantized.getCodes()), scales = channel.send(quantized.getScales());
  auto turnBack = [&](Builder &at, Value values) {
    return at.sliceAxis(at.reshape(at.create<RotateOp>(values, true), padded), -1, 0, width);
  };
  return {turnBack(channel.receiver.b, dequantize(channel.receiver, codes, scales)), error,
          turnBack(b, echo)};
}

Delivery sendAs(NumberFormat format, const Channel &channel, Value tensor) {
  Builder &b = channel.sender.b;
  if (isQuantized(format))
    return sendQuantized(channel, tensor, bitsOf(format));
  if (format == NumberFormat::Fp32)
    return {channel.send(tensor), b.splat({}, b.ops.getF32Type(), 0)};
  assert(bitsOf(format) == 16 && "each format has its way of sending");
  return sendNarrowed(channel, tensor,
                      format == NumberFormat::Fp16 ? b.ops.getF16Type() : b.ops.getBF16Type());
}

/// The error of a projection, from the lengths before and after it.
Value buildLostEnergy(Builder &b, Value whole, Value kept) {
  return b.max(b.sub(buildSumOfSquares(b, whole), buildSumOfSquares(b, kept)), 0);
}

Delivery sendLargest(const Codec &codec, const Channel &channel, Value tensor) {
  Builder &b = channel.sender.b;
  auto largest = b.create<TopKOp>(withWidth(tensor, keptOf(codec, shapeOf(tensor).back())),
                                  typeOf(tensor).clone(b.ops.getI1Type()), tensor);
  Delivery values = sendAs(codec.format, channel, largest.getValues());
  Value error = b.add(values.squaredError, buildLostEnergy(b, tensor, largest.getValues()));
  Value kept = channel.send(largest.getKept());
  return {channel.receiver.b.create<SpreadOp>(tensor.getType(), values.restored, kept), error};
}

Delivery sendFactors(const Codec &codec, const Channel &channel, Value tensor) {
  int64_t rows = shapeOf(tensor)[0], length = shapeOf(tensor)[1], width = shapeOf(tensor)[2];
  int64_t rank = keptOf(codec, std::min(length, width));
  RankedTensorType type = typeOf(tensor);
  Builder &b = channel.sender.b;
  auto svd = b.create<SvdOp>(type.clone({rows, length, rank}), type.clone({rows, rank}),
                             type.clone({rows, rank, width}), tensor);

  // A token's coordinates share a scale. With the singular values among them, the error that
  // quantizing adds is in proportion to the token, and not to the largest singular value.
  bool weighted = isQuantized(codec.format);
  auto weigh = [](Builder &at, Value left, Value values) {
    return at.mul(left, at.unsqueeze(values, 1));
  };
  Delivery left = sendAs(codec.format, channel,
                         weighted ? weigh(b, svd.getLeft(), svd.getValues()) : svd.getLeft());
  Channel second = channel;
  second.stream = deriveKey(channel.stream, 0);
  Delivery right = sendAs(codec.format, second, svd.getRight());

  // The vectors have length one, so an error in them counts by the mean squared singular value.
  Value perVector = b.div(buildSumOfSquares(b, svd.getValues()), static_cast<double>(rows * rank));
  Value error = b.add(weighted ? left.squaredError : b.mul(left.squaredError, perVector),
                      b.mul(right.squaredError, perVector));
  error = b.add(error, buildLostEnergy(b, tensor, svd.getValues()));

  Builder &r = channel.receiver.b;
  // Half precision could not hold the magnitude, so the few singular values cross whole.
  Value coordinates =
      weighted ? left.restored : weigh(r, left.restored, channel.send(svd.getValues()));
  return {r.matmul(coordinates, right.restored), error};
}

} // namespace

Delivery buildCodec(const Codec &codec, Value tensor, const Channel &channel) {
  switch (codec.reduction) {
  case Reduction::None:
    return sendAs(codec.format, channel, tensor);
  case Reduction::Svd:
    return sendFactors(codec, channel, tensor);
  case Reduction::TopK:
    return sendLargest(codec, channel, tensor);
  }
  llvm_unreachable("every reduction is handled");
}

Value buildSumOfSquares(Builder &b, Value tensor) {
  return b.sumTo(b.sum(b.mul(tensor, tensor), -1), {});
}

} // namespace neb
