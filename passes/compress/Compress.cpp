#include "ir/RowAxes.h"
#include "passes/Passes.h"
#include "passes/analysis/Padding.h"
#include "passes/compress/Channel.h"
#include "passes/compress/Codecs.h"
#include "passes/compress/Crossings.h"
#include "passes/compress/ErrorMeter.h"
#include "passes/compress/IntegerCodec.h"

#include "mlir/Interfaces/SideEffectInterfaces.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_COMPRESSPASS
#include "passes/Passes.h.inc"

namespace {

/// Above the streams of the model's dropout and of LoRA's.
constexpr uint32_t kFirstRoundingStream = 3U << 29;

/// A narrower tensor has too few channels to tell apart, and a shorter row no bits to spare.
constexpr int64_t kLeastChannels = 16, kLeastTokens = 16;

bool takesIntegers(const Codec &codec) {
  return codec.reduction == Reduction::None && isQuantized(codec.format);
}

/// Which tokens matter, as `Padding` defines it.
Value buildUnpadded(Builder &b, Padding padding) {
  Value position = b.iota(shapeOf(padding.mask), b.ops.getI32Type(), 1);
  auto lastOf = [&](Value flags) {
    return b.reduce(ReduceKind::Max, b.select(flags, position, -1), 1);
  };
  Value last = lastOf(b.convert(padding.mask, b.ops.getI1Type()));
  Value isEmpty = b.compare(Predicate::Lt, last, 0);
  if (padding.labels)
    last = b.max(last, lastOf(b.compare(Predicate::Ge, padding.labels, 0)));
  return b.binary(BinaryKind::Or, b.compare(Predicate::Le, position, last), isEmpty);
}

/// What the graphs of a module share.
struct Shared {
  const Route &route;
  ErrorMeter meter;
  ChannelStatistics statistics;
  DenseSet<Operation *> adapting; ///< The links on which some tensor adapts.
};

class GraphCompressor {
public:
  GraphCompressor(GraphOp graph, Shared &shared)
      : graph(graph), trains(graph.getMode() == GraphMode::Train), route(shared.route),
        shared(shared) {}

  void run(ArrayRef<Crossing> crossings) {
    for (const Crossing &crossing : crossings)
      if (trains && takesIntegers(crossing.codec) && crossing.id.width >= kLeastChannels)
        shared.statistics.declare(crossing.id, crossing.transfer);
    for (auto [index, crossing] : llvm::enumerate(crossings))
      rewrite(crossing, kFirstRoundingStream + index);
  }

private:
  /// An input, in the cloud of `segment` and before all that may use it.
  Value fetch(Value input, int64_t segment) {
    if (Operation *first = &graph.getBody()->front(); first != input.getDefiningOp())
      input.getDefiningOp()->moveBefore(first);
    Value fetched = bringTo(input, segment, route, /*exact=*/true);
    SmallVector<Operation *> hops;
    for (Value hop = fetched; hop != input; hop = hops.back()->getOperand(0))
      hops.push_back(hop.getDefiningOp());
    for (Operation *hop : hops)
      hop->moveAfter(input.getDefiningOp());
    return fetched;
  }

  Value fetchKeys(int64_t segment) {
    auto keys = getBatchInput(graph, kRowKeysInput).getDefiningOp<InputOp>();
    keys.setDeviceAttr(FlatSymbolRefAttr::get(DeviceOp(route.front())));
    return fetch(keys, segment);
  }

  /// What the runtime has chosen for a link that adapts.
  Value fetchStep(LinkOp link, FlatSymbolRefAttr device) {
    shared.adapting.insert(link);
    Value &step = steps[{link, device}];
    if (auto ops = OpBuilder::atBlockBegin(graph.getBody()); !step)
      step = InputOp::create(
          ops, link.getLoc(), RankedTensorType::get({}, ops.getF32Type()), InputRole::Setting,
          std::string(kCodecStepPrefix) + nameLink(link.getFirst(), link.getSecond()), device);
    return step;
  }

  /// The step of a crossing on a link whose own is `step`.
  static double stepOf(const Crossing &crossing, double step) {
    double most = quantizerStep(bitsOf(crossing.codec.format));
    return step == 0
               ? 0
               : std::max<double>(std::min(step, most) * crossing.coarseness, quantizerStep(8));
  }

  /// Sets the channel's step, and says at which ends the tensor may cross as it is.
  std::array<Value, 2> addStep(Crossing crossing, Channel &channel) {
    Builder &b = channel.sender.b;
    double most = quantizerStep(bitsOf(crossing.codec.format));
    if (!crossing.link.getAdapts()) {
      channel.step = b.splat({}, b.ops.getF32Type(), stepOf(crossing, most));
      return {};
    }
    Value step = fetchStep(crossing.link, crossing.transfer.getSourceAttr());
    Value isExact = b.compare(Predicate::Eq, step, 0);
    channel.step = b.select(isExact, 0,
                            b.max(b.mul(b.min(step, most), crossing.coarseness), quantizerStep(8)));
    return {isExact,
            channel.receiver.b.compare(
                Predicate::Eq, fetchStep(crossing.link, crossing.transfer.getTargetAttr()), 0)};
  }

  /// The bits of each element of a part, with the codec that the link starts with.
  double expectBits(Crossing crossing, Value part) {
    constexpr double kBitsOfZeros = 0.01;
    bool skipsPadding = crossing.padding.mask || !crossing.id.isForward;
    bool hasTokens = rankOf(part) > 2 && shapeOf(part)[1] > 1;
    double fill = skipsPadding && hasTokens ? graph.getFill() : 1;
    if (!crossing.link.getAdapts() || crossing.codec.isNone())
      return fill * estimateBits(part, quantizerStep(8));
    double step = quantizerStep(bitsOf(codecOf(crossing.link, Phase::Forward).format));
    if (elementTypeOf(part).isF32() != (step == 0))
      return kBitsOfZeros;
    return fill * estimateBits(part, hasTokens || rankOf(part) < 4 ? stepOf(crossing, step)
                                                                   : quantizerStep(8));
  }

  /// Gives which tokens are real, if it has set the others to zero.
  Value zeroPadding(Crossing crossing, Builder &b) {
    Padding padding = crossing.padding;
    if (!padding.mask)
      return {};
    padding.mask = fetch(padding.mask, crossing.id.from);
    if (padding.labels)
      padding.labels = fetch(padding.labels, crossing.id.from);
    Value real = b.unsqueeze(crossing.codec.reduction == Reduction::Svd
                                 ? b.convert(padding.mask, b.ops.getI1Type())
                                 : buildUnpadded(b, padding),
                             -1);
    crossing.transfer.getInputMutable().assign(b.select(real, crossing.transfer.getInput(), 0));
    return real;
  }

  void rewrite(Crossing crossing, uint32_t stream) {
    TransferOp transfer = crossing.transfer;
    PlacingBuilder sending(graph.getContext()), receiving(graph.getContext());
    sending.place = placeOf(transfer.getInput());
    receiving.place = placeOf(transfer.getResult());
    sending.setInsertionPoint(transfer);
    receiving.setInsertionPoint(transfer);
    Builder sender(sending, transfer.getLoc()), receiver(receiving, transfer.getLoc());

    Value real = zeroPadding(crossing, sender), tensor = transfer.getInput();
    auto expect = [&](TransferOp op) {
      if (graph.getFill() < 1 || crossing.link.getAdapts())
        op.setBitsAttr(sending.getF64FloatAttr(expectBits(crossing, op.getInput())));
      return op;
    };
    if (crossing.codec.isNone())
      return void(expect(transfer));

    auto send = [&](Value part) -> Value {
      return expect(
          receiver.create<TransferOp>(part, transfer.getSource(), transfer.getTarget(), true));
    };
    Channel channel{{sender}, {receiver}, send, stream};
    // A codec works along the last axis, and an SVD on the matrices that the first one counts.
    int64_t rows = graph.getRows();
    std::optional<RowAxis> axis = RowAxis::find(shapeOf(tensor), transfer.getRowStride(), rows);
    KeyedRows keyed(shapeOf(tensor), axis, rows);
    bool isAsItWas = ArrayRef(keyed.shape()) == shapeOf(tensor);
    bool isByRow = isQuantized(crossing.codec.format) && axis && axis->index + 1 < rankOf(tensor) &&
                   (crossing.codec.reduction != Reduction::Svd || isAsItWas);
    if (isByRow)
      tensor = keyed.arrange(sender, tensor);
    if (isByRow && trains) {
      channel.sender.keys = fetchKeys(crossing.id.from);
      channel.receiver.keys = fetchKeys(crossing.id.to);
    }

    Operation *before = transfer->getPrevNode();
    Value restored, error, signal;
    if (takesIntegers(crossing.codec)) {
      bool isKnown = shared.statistics.has(crossing.id) && (!real || !isByRow || isAsItWas);
      bool hasRows = isByRow && rankOf(tensor) == 3 && shapeOf(tensor)[1] >= kLeastTokens;
      IntegerDelivery delivery = buildIntegerCodec(
          {crossing.id, transfer, isKnown ? &shared.statistics : nullptr, isKnown && trains,
           isKnown && hasRows, real, addStep(crossing, channel)},
          tensor, channel);
      std::tie(restored, error, signal) =
          std::tie(delivery.restored, delivery.squaredError, delivery.squaredSignal);
    } else {
      Delivery delivery = buildCodec(crossing.codec, tensor, channel);
      std::tie(restored, error, signal) =
          std::tuple(delivery.restored, delivery.squaredError, buildSumOfSquares(sender, tensor));
    }
    if (trains)
      shared.meter.record(sender, transfer, error, signal);
    for (Operation *op = before->getNextNode(); op != transfer; op = op->getNextNode())
      if (!isa<TransferOp>(op))
        op->setDiscardableAttr(kCodecAttr, sending.getUnitAttr());
    transfer.replaceAllUsesWith(isByRow ? keyed.restore(receiver, restored) : restored);
    eraseUnused(before, transfer);
  }

  /// Erases `last`, and those of the ops since `before` that nothing needs.
  static void eraseUnused(Operation *before, Operation *last) {
    for (Operation *op = last, *previous = nullptr; op != before; op = previous) {
      previous = op->getPrevNode();
      if (isOpTriviallyDead(op))
        op->erase();
    }
  }

  GraphOp graph;
  bool trains;
  const Route &route;
  Shared &shared;
  DenseMap<std::pair<Operation *, Attribute>, Value> steps; ///< By link and device.
};

/// Copies the training graphs for each step at which some link changes its codecs.
void copyGraphsForPhases(ModuleOp module) {
  SmallVector<GraphOp> graphs = graphsOf(module, GraphMode::Train);
  if (graphs.empty())
    return;
  SymbolTable symbols(module);
  auto next = std::next(Block::iterator(graphs.back()));
  for (int64_t step : phaseStepsOf(module))
    for (GraphOp graph : graphs) {
      GraphOp copy = graph.clone();
      copy.setName((graph.getName() + ".from_step_" + Twine(step)).str());
      copy.setFirstStep(step);
      symbols.insert(copy, next);
    }
}

struct Compress : impl::CompressPassBase<Compress> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    FailureOr<Route> route = readRoute(module);
    if (failed(route))
      return signalPassFailure();
    for (LinkOp link : module.getOps<LinkOp>())
      settleCodecs(link, std::bind_front(codecOf, link));
    copyGraphsForPhases(module);
    // All is decided first, since the analyses know nothing of codec ops.
    llvm::MapVector<GraphOp, SmallVector<Crossing>> crossings;
    SmallVector<GraphOp> trained = graphsOf(module, GraphMode::Train);
    for (GraphOp graph : trained) {
      FailureOr<SmallVector<Crossing>> found = findCrossings(graph, *route);
      if (failed(found))
        return signalPassFailure();
      crossings[graph] = std::move(*found);
    }
    for (GraphOp graph : graphsOf(module, GraphMode::Eval)) {
      GraphOp *like = llvm::find_if(
          trained, [&](GraphOp other) { return other.getLengthsAttr() == graph.getLengthsAttr(); });
      SmallVector<Crossing> found = findEvaluationCrossings(
          graph, like == trained.end() ? SmallVector<Crossing>() : crossings[*like]);
      crossings[graph] = std::move(found);
    }

    SymbolTable symbols(module);
    Shared shared{*route, {module, symbols}, {module, symbols}};
    for (const auto &[graph, own] : crossings)
      GraphCompressor(graph, shared).run(own);
    shared.statistics.addUpdates();
    shared.meter.report();
    for (LinkOp link : module.getOps<LinkOp>())
      link.setAdapts(shared.adapting.contains(link));
  }
};

} // namespace
} // namespace neb
