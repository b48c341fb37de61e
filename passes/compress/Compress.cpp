#include "passes/Passes.h"
#include "passes/Placement.h"
#include "passes/analysis/Causality.h"
#include "passes/compress/Channel.h"
#include "passes/compress/Codecs.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_COMPRESSPASS
#include "passes/Passes.h.inc"

namespace {

/// Below this width a codec saves few bytes, and spends the precision of what the loss reads.
constexpr int64_t kMinimumWidth = 16;

/// The graph's one mask of shape `[rows, length]` for `tensor`, or null.
Value findMask(GraphOp graph, Value tensor) {
  auto masks = llvm::filter_to_vector(graph.getOps<InputOp>(), [&](InputOp input) {
    return input.getRole() == InputRole::Mask && shapeOf(input) == shapeOf(tensor).drop_back();
  });
  return masks.size() == 1 ? masks.front() : Value();
}

class GraphCompressor {
public:
  GraphCompressor(ModuleOp module, GraphOp graph, const Route &route)
      : module(module), graph(graph), route(route) {}

  LogicalResult run() {
    SmallVector<std::pair<TransferOp, Codec>> work;
    for (TransferOp transfer : graph.getOps<TransferOp>()) {
      if (transfer.getExact() || !elementTypeOf(transfer).isF32() || rankOf(transfer) < 2 ||
          shapeOf(transfer).back() < kMinimumWidth)
        continue;
      LinkOp link = findLink(module, transfer.getSource(), transfer.getTarget());
      if (!link)
        return transfer.emitOpError("has no link");
      Codec codec = codecOf(link, placeOf(transfer.getResult()).phase);
      if (factorsActivations(transfer, codec) && isCausal(transfer))
        return emitError(link.getLoc())
               << "forward codec " << codec.str() << " mixes positions, so in a causal model it "
               << "would show later tokens to earlier ones; use int8 or fp16 forward";
      if (!codec.isNone())
        work.emplace_back(transfer, codec);
    }
    for (auto [transfer, codec] : work)
      compress(transfer, codec);
    return success();
  }

private:
  static bool factorsActivations(TransferOp transfer, const Codec &codec) {
    return codec.reduction == Reduction::Svd && rankOf(transfer) == 3 &&
           placeOf(transfer.getResult()).phase == Phase::Forward;
  }

  bool isCausal(Value value) {
    if (auto loss = findOp<LossOp>(module); loss && loss.getShiftLabels())
      return true;
    if (!causalValues)
      causalValues = findCausalValues(graph);
    return causalValues->contains(value);
  }

  void compress(TransferOp transfer, const Codec &codec) {
    PlacingBuilder sending(module.getContext()), receiving(module.getContext());
    Value tensor = transfer.getInput();
    sending.place = placeOf(tensor);
    receiving.place = placeOf(transfer.getResult());
    sending.setInsertionPoint(transfer);
    receiving.setInsertionPoint(transfer);
    Builder sender(sending, transfer.getLoc()), receiver(receiving, transfer.getLoc());

    // Padding would take up singular values. Its gradient is zero already.
    if (Value mask = factorsActivations(transfer, codec) ? findMask(graph, tensor) : Value()) {
      mask.getDefiningOp()->moveBefore(&graph.getBody()->front());
      mask = bringTo(mask, sending.place.segment, route, /*exact=*/true);
      tensor =
          sender.select(sender.unsqueeze(sender.convert(mask, sending.getI1Type()), -1), tensor, 0);
    }
    auto send = [&](Value part) -> Value {
      return receiver.create<TransferOp>(part, transfer.getSource(), transfer.getTarget(), true);
    };
    transfer.replaceAllUsesWith(buildCodec(codec, tensor, {{sender}, {receiver}, send}).restored);
    transfer.erase();
  }

  ModuleOp module;
  GraphOp graph;
  const Route &route;
  std::optional<DenseSet<Value>> causalValues;
};

struct Compress : impl::CompressPassBase<Compress> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    FailureOr<Route> route = readRoute(module);
    if (failed(route))
      return signalPassFailure();
    for (LinkOp link : module.getOps<LinkOp>()) {
      link.setForward(codecOf(link, Phase::Forward).str());
      link.setBackward(codecOf(link, Phase::InputGradient).str());
    }
    for (GraphOp graph : graphsOf(module, GraphMode::Train))
      if (failed(GraphCompressor(module, graph, *route).run()))
        return signalPassFailure();
  }
};

} // namespace
} // namespace neb
