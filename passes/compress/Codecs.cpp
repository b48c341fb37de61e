#include "passes/compress/Codecs.h"

#include <cmath>

using namespace mlir;

namespace neb {
namespace {

constexpr int64_t kBlockSize = 32;

/// The two ends of a link.
struct Channel {
  Builder &sender, &receiver;
  function_ref<Value(Value)> send;
};

Value sendNarrowed(Channel channel, Value tensor, Type narrow) {
  Value sent = channel.send(channel.sender.create<NarrowOp>(typeOf(tensor).clone(narrow), tensor));
  return channel.receiver.convert(sent, elementTypeOf(tensor));
}

Value sendQuantized(Channel channel, Value tensor) {
  // Blocks are as even as can be, so that few zeros fill the last.
  Shape shape(shapeOf(tensor));
  int64_t width = shape.back();
  shape.back() = llvm::divideCeil(width, kBlockSize);
  shape.push_back(llvm::divideCeil(width, shape.back()));
  OpBuilder &types = channel.sender.ops;
  auto quantized = channel.sender.create<QuantizeOp>(
      RankedTensorType::get(shape, types.getI8Type()),
      RankedTensorType::get(reduceShape(shape, shape.size() - 1), types.getBF16Type()), tensor);
  Value codes = channel.send(quantized.getCodes()), scales = channel.send(quantized.getScales());
  return channel.receiver.create<DequantizeOp>(tensor.getType(), codes, scales);
}

Value sendAs(NumberFormat format, Channel channel, Value tensor) {
  switch (format) {
  case NumberFormat::Fp32:
    return channel.send(tensor);
  case NumberFormat::Fp16:
    return sendNarrowed(channel, tensor, channel.sender.ops.getF16Type());
  case NumberFormat::Bf16:
    return sendNarrowed(channel, tensor, channel.sender.ops.getBF16Type());
  case NumberFormat::Int8:
    return sendQuantized(channel, tensor);
  }
  llvm_unreachable("every format is handled");
}

Value sendFactors(const Codec &codec, Channel channel, Value tensor) {
  int64_t rows = shapeOf(tensor)[0], length = shapeOf(tensor)[1], width = shapeOf(tensor)[2];
  // The small term keeps 0.6 * 5 from rounding up to 4.
  int64_t rank = std::max(1.0, std::ceil(*codec.svdRatio * std::min(length, width) - 1e-9));
  RankedTensorType type = typeOf(tensor);
  auto svd =
      channel.sender.create<SvdOp>(type.clone({rows, length, rank}), type.clone({rows, rank}),
                                   type.clone({rows, rank, width}), tensor);
  Value left = sendAs(codec.format, channel, svd.getLeft());
  // The singular values are few, and carry all of the magnitude.
  Value values = channel.send(svd.getValues());
  Value right = sendAs(codec.format, channel, svd.getRight());
  Builder &b = channel.receiver;
  return b.matmul(b.mul(left, b.unsqueeze(values, 1)), right);
}

} // namespace

Codec codecOf(LinkOp link, Phase phase) {
  Codec codec = phase == Phase::Forward ? link.getForwardCodec() : link.getBackwardCodec();
  if (!codec.automatic)
    return codec;
  return {.format = link.getBandwidth() ? NumberFormat::Int8 : NumberFormat::Fp32};
}

double estimateRatio(const Codec &codec) {
  double bits = codec.format == NumberFormat::Fp32   ? 32
                : codec.format == NumberFormat::Int8 ? 8 + 16.0 / kBlockSize
                                                     : 16;
  return codec.svdRatio.value_or(1) * bits / 32;
}

Value buildCodec(const Codec &codec, Value tensor, Builder &sender, Builder &receiver,
                 function_ref<Value(Value)> send) {
  Channel channel{sender, receiver, send};
  if (codec.svdRatio && rankOf(tensor) == 3)
    return sendFactors(codec, channel, tensor);
  return sendAs(codec.format, channel, tensor);
}

} // namespace neb
