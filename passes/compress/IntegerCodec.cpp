#include "passes/compress/IntegerCodec.h"

#include "support/Random.h"

using namespace mlir;

namespace neb {
namespace {

constexpr Codec kIntegers{.format = NumberFormat::Int8};

/// What one end of the link has.
class End {
public:
  End(const IntegerCrossing &crossing, Builder &b, StringRef device, Value isExact)
      : crossing(crossing), b(b), device(device), isExact(isExact) {
    if (crossing.statistics)
      shape = crossing.statistics->read(b, crossing.id, device);
  }

  Value even(Value tensor) const {
    if (!crossing.statistics)
      return tensor;
    Value evened = b.div(b.sub(tensor, shape.mean), shape.unit);
    return withoutFirst(crossing.real ? b.select(crossing.real, evened, 0) : evened);
  }

  /// Takes what the quantizers gave, and the tensor itself as far as it crossed.
  Value restore(Value evened, Value first, Value exact) const {
    Value restored = evened;
    if (crossing.statistics)
      restored = b.add(b.mul(evened, shape.unit), shape.mean);
    if (crossing.addsToStatistics) {
      Value largest = b.reduce(ReduceKind::Max, b.unary(UnaryKind::Abs, evened), -1);
      Value seen = b.select(b.compare(Predicate::Gt, largest, 0), restored, 0);
      crossing.statistics->add(b, crossing.id, device,
                               isExact ? b.select(isExact, withoutFirst(exact), seen) : seen);
    }
    if (first)
      restored = b.select(isFirst(restored), first, restored);
    return isExact ? b.select(isExact, exact, restored) : restored;
  }

  std::pair<Value, Value> measure(Value tensor, Value restored) const {
    Value weights = buildTokenWeights(b, withoutFirst(tensor));
    auto weigh = [&](Value values) {
      values = crossing.statistics ? b.div(values, shape.deviation) : values;
      return b.sumTo(b.mul(b.sum(b.mul(values, values), -1), weights), {});
    };
    return {weigh(b.sub(restored, tensor)),
            weigh(crossing.statistics ? b.sub(tensor, shape.mean) : tensor)};
  }

private:
  Value isFirst(Value like) const {
    return b.compare(Predicate::Eq, b.iota({1, shapeOf(like)[1], 1}, b.ops.getI32Type(), 1), 0);
  }

  Value withoutFirst(Value tensor) const {
    return crossing.sparesFirst ? b.select(isFirst(tensor), 0, tensor) : tensor;
  }

  const IntegerCrossing &crossing;
  Builder &b;
  StringRef device;
  Value isExact;
  ChannelShape shape;
};

} // namespace

IntegerDelivery buildIntegerCodec(const IntegerCrossing &crossing, Value tensor,
                                  const Channel &channel) {
  TransferOp transfer = crossing.transfer;
  Builder &b = channel.sender.b;
  End sender(crossing, b, transfer.getSource(), crossing.isExact[0]);
  End receiver(crossing, channel.receiver.b, transfer.getTarget(), crossing.isExact[1]);

  Delivery rest = buildCodec(kIntegers, sender.even(tensor), channel), first;
  // Language models park huge values there, and all later tokens attend to it.
  if (crossing.sparesFirst) {
    Channel finer = channel;
    finer.step = b.min(channel.step, quantizerStep(8));
    finer.stream = deriveKey(channel.stream, 0);
    first = buildCodec(kIntegers, b.sliceAxis(tensor, 1, 0, 1), finer);
  }
  // Of the two forms, one is all zeros, which take no room on the wire.
  Value exact =
      crossing.isExact[0] ? channel.send(b.select(crossing.isExact[0], tensor, 0)) : Value();
  auto [error, signal] = sender.measure(tensor, sender.restore(rest.echo, first.echo, tensor));
  return {receiver.restore(rest.restored, first.restored, exact), error, signal};
}

} // namespace neb
