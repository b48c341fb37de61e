#include "ir/RowAxes.h"
#include "passes/Passes.h"
#include "passes/analysis/Causality.h"
#include "passes/analysis/Padding.h"
#include "passes/compress/Channel.h"
#include "passes/compress/Codecs.h"
#include "passes/compress/ErrorMeter.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_COMPRESSPASS
#include "passes/Passes.h.inc"

namespace {

/// Above the streams of the model's dropout and of LoRA's.
constexpr uint32_t kFirstRoundingStream = 3U << 29;

/// The graph's one mask of shape `[rows, length]` for `tensor`, or null.
Value findOnlyMask(GraphOp graph, Value tensor) {
  auto masks = llvm::filter_to_vector(graph.getOps<InputOp>(),
                                      [&](InputOp input) { return mayMask(input, tensor); });
  return masks.size() == 1 ? masks.front() : Value();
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

/// What is to be done with one transfer.
struct Crossing {
  TransferOp transfer;
  Codec codec;
  Padding padding; ///< Its mask is null unless padding is to be zeroed.
  uint32_t stream;
};

class GraphCompressor {
public:
  GraphCompressor(GraphOp graph, const Route &route, ErrorMeter &meter)
      : module(graph.getParentOp()), graph(graph), route(route), meter(meter) {}

  LogicalResult run() {
    // All is decided first, since the analyses know nothing of codec ops.
    Provenance provenance(graph, SymbolTable(module));
    SmallVector<Crossing> crossings;
    for (TransferOp transfer : graph.getOps<TransferOp>()) {
      if (transfer.getExact())
        continue;
      LinkOp link = findLink(module, transfer.getSource(), transfer.getTarget());
      if (!link)
        return transfer.emitOpError("has no link");
      Phase phase = placeOf(transfer.getResult()).phase;
      Codec codec = codecFor(codecOf(link, phase, graph.getFirstStep()), transfer);
      bool factors = phase == Phase::Forward && codec.reduction == Reduction::Svd;
      if (factors && isCausal(transfer))
        return emitError(link.getLoc())
               << "forward codec " << codec.str() << " mixes positions, so in a causal model it "
               << "would show later tokens to earlier ones; use int8 or fp16 forward";
      // Padding would take up singular values, so there it goes even if that is not exact. Its
      // gradient is zero already.
      Padding padding;
      if (factors)
        padding.mask = findOnlyMask(graph, transfer);
      else if (phase == Phase::Forward && !link.isInner())
        padding = findPadding(transfer, provenance);
      // Labels are not sent out for this.
      if (padding.labels &&
          route[placeOf(transfer.getInput()).segment] != route[placeOf(padding.labels).segment])
        padding = {};
      uint32_t stream = kFirstRoundingStream + crossings.size();
      crossings.push_back({transfer, codec, padding, stream});
    }
    for (const Crossing &crossing : crossings)
      rewrite(crossing);
    return success();
  }

private:
  bool isCausal(Value value) {
    if (auto loss = findOp<LossOp>(module); loss && loss.getShiftLabels())
      return true;
    if (!causalValues)
      causalValues = findCausalValues(graph);
    return causalValues->contains(value);
  }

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

  void rewrite(Crossing crossing) {
    TransferOp transfer = crossing.transfer;
    Value tensor = transfer.getInput();
    PlacingBuilder sending(module.getContext()), receiving(module.getContext());
    sending.place = placeOf(tensor);
    receiving.place = placeOf(transfer.getResult());
    sending.setInsertionPoint(transfer);
    receiving.setInsertionPoint(transfer);
    Builder sender(sending, transfer.getLoc()), receiver(receiving, transfer.getLoc());

    if (Padding padding = crossing.padding; padding.mask) {
      padding.mask = fetch(padding.mask, sending.place.segment);
      if (padding.labels)
        padding.labels = fetch(padding.labels, sending.place.segment);
      Value real = crossing.codec.reduction == Reduction::Svd
                       ? sender.convert(padding.mask, sending.getI1Type())
                       : buildUnpadded(sender, padding);
      tensor = sender.select(sender.unsqueeze(real, -1), tensor, 0);
      transfer.getInputMutable().assign(tensor);
    }
    if (crossing.codec.isNone())
      return;

    auto send = [&](Value part) -> Value {
      return receiver.create<TransferOp>(part, transfer.getSource(), transfer.getTarget(), true);
    };
    Channel channel{{sender}, {receiver}, send, crossing.stream};
    // A codec works along the last axis, and an SVD on the matrices that the first one counts.
    int64_t rows = graph.getRows();
    std::optional<RowAxis> axis = RowAxis::find(shapeOf(tensor), transfer.getRowStride(), rows);
    KeyedRows keyed(shapeOf(tensor), axis, rows);
    bool draws =
        isQuantized(crossing.codec.format) && axis && axis->index + 1 < rankOf(tensor) &&
        (crossing.codec.reduction != Reduction::Svd || ArrayRef(keyed.shape()) == shapeOf(tensor));
    if (draws) {
      tensor = keyed.arrange(sender, tensor);
      channel.sender.keys = fetchKeys(sending.place.segment);
      channel.receiver.keys = fetchKeys(receiving.place.segment);
    }
    Operation *before = transfer->getPrevNode();
    Delivery delivery = buildCodec(crossing.codec, tensor, channel);
    meter.record(sender, transfer, tensor, delivery.squaredError);
    for (Operation *op = before->getNextNode(); op != transfer; op = op->getNextNode())
      if (!isa<TransferOp>(op))
        op->setDiscardableAttr(kCodecAttr, sending.getUnitAttr());
    transfer.replaceAllUsesWith(draws ? keyed.restore(receiver, delivery.restored)
                                      : delivery.restored);
    transfer.erase();
  }

  ModuleOp module;
  GraphOp graph;
  const Route &route;
  ErrorMeter &meter;
  std::optional<DenseSet<Value>> causalValues;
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
    ErrorMeter meter(module);
    for (GraphOp graph : graphsOf(module, GraphMode::Train))
      if (failed(GraphCompressor(graph, *route, meter).run()))
        return signalPassFailure();
    meter.report();
  }
};

} // namespace
} // namespace neb
