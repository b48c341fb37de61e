#include "passes/compress/Crossings.h"

#include "passes/analysis/Causality.h"
#include "passes/compress/Codecs.h"

#include <cmath>

using namespace mlir;

namespace neb {
namespace {

/// No tensor takes more than half a bit more or less than its codec says.
constexpr double kMostCoarseness = M_SQRT2;
/// Packing leaves about a seventh of a bit unspent, which a finer step takes.
constexpr double kMeanCoarseness = 0.9;

/// The graph's one mask of shape `[rows, length]` for `tensor`, or null.
Value findOnlyMask(GraphOp graph, Value tensor) {
  auto masks = llvm::filter_to_vector(graph.getOps<InputOp>(),
                                      [&](InputOp input) { return mayMask(input, tensor); });
  return masks.size() == 1 ? masks.front() : Value();
}

/// With their links' codecs, after `adjust`.
SmallVector<Crossing> listCrossings(GraphOp graph, function_ref<Codec(const Codec &)> adjust) {
  SmallVector<Crossing> crossings;
  std::map<CrossingId, int> counts;
  // An evaluation goes by the last phase, whose score counts most.
  int64_t step = graph.getMode() == GraphMode::Train ? graph.getFirstStep() : INT64_MAX;
  for (TransferOp transfer : graph.getOps<TransferOp>()) {
    if (transfer.getExact())
      continue;
    LinkOp link = findLink(graph.getParentOp(), transfer.getSource(), transfer.getTarget());
    Place place = placeOf(transfer.getResult());
    CrossingId id{place.phase == Phase::Forward, placeOf(transfer.getInput()).segment,
                  place.segment, rankOf(transfer) > 0 ? shapeOf(transfer).back() : 1};
    id.ordinal = counts[id]++;
    Codec codec;
    if (link)
      codec = link.getAdapts() ? Codec{.format = formatWithBits(kAdaptiveBits.back())}
                               : codecOf(link, place.phase, step);
    crossings.push_back({transfer, link, id, codecFor(adjust(codec), transfer)});
  }
  return crossings;
}

/// The square of what an error costs the gradient, if the layers before its cut are the share
/// `depth` of all. That of an activation disturbs every gradient, and the more, the more layers it
/// passes. That of a gradient reaches only the layers before it. The factors are from SmolLM2.
double costOfError(bool isForward, double depth) {
  return isForward ? 1 + 3 * (1 - depth) : std::max(1.5 * depth, 0.3);
}

/// Keeps each link's bits, but moves them to where they do most good: where tensors have one
/// format, the error is least if each one's step is in inverse proportion to its cost.
void shareBits(GraphOp graph, MutableArrayRef<Crossing> crossings) {
  auto layers = llvm::filter_to_vector(graph.getOps<AttentionOp>(), [](Operation *op) {
    return placeOf(op).phase == Phase::Forward;
  });
  std::map<std::pair<Operation *, NumberFormat>, SmallVector<Crossing *>> groups;
  for (Crossing &crossing : crossings)
    if (const Codec &codec = crossing.codec;
        !layers.empty() && codec.reduction == Reduction::None && bitsOf(codec.format) < 8)
      groups[{crossing.link, codec.format}].push_back(&crossing);
  auto logCostOf = [&](const Crossing *crossing) {
    double before = llvm::count_if(layers, [&](Operation *op) {
      return placeOf(op).segment < std::max(crossing->id.from, crossing->id.to);
    });
    return std::log(costOfError(crossing->id.isForward, before / layers.size())) / 2;
  };
  for (const auto &[key, group] : groups) {
    double sum = 0, values = 0;
    for (const Crossing *crossing : group) {
      sum += logCostOf(crossing) * sizeOf(TransferOp(crossing->transfer));
      values += sizeOf(TransferOp(crossing->transfer));
    }
    for (Crossing *crossing : group)
      crossing->coarseness =
          kMeanCoarseness * std::clamp(std::exp(sum / values - logCostOf(crossing)),
                                       1 / kMostCoarseness, kMostCoarseness);
  }
}

} // namespace

FailureOr<SmallVector<Crossing>> findCrossings(GraphOp graph, const Route &route) {
  ModuleOp module = graph.getParentOp();
  auto isCausal = [&](Value value) {
    auto loss = findOp<LossOp>(module);
    return (loss && loss.getShiftLabels()) || findCausalValues(graph).contains(value);
  };
  Provenance provenance(graph, SymbolTable(module));
  SmallVector<Crossing> crossings = listCrossings(graph, [](const Codec &codec) { return codec; });
  for (auto &[transfer, link, id, codec, padding, coarseness] : crossings) {
    if (!link)
      return transfer.emitOpError("has no link");
    bool factors = id.isForward && codec.reduction == Reduction::Svd;
    if (factors && isCausal(transfer))
      return emitError(link.getLoc())
             << "forward codec " << codec.str() << " mixes positions, so in a causal model it "
             << "would show later tokens to earlier ones; use int8 or fp16 forward";
    // Padding would take up singular values, so there it goes even if that is not exact. Its
    // gradient is zero already.
    if (factors)
      padding.mask = findOnlyMask(graph, transfer);
    else if (id.isForward && !link.isInner())
      padding = findPadding(transfer, provenance);
    // Labels are not sent out for this.
    if (padding.labels && route[id.from] != route[placeOf(padding.labels).segment])
      padding = {};
  }
  shareBits(graph, crossings);
  return crossings;
}

SmallVector<Crossing> findEvaluationCrossings(GraphOp graph, ArrayRef<Crossing> trained) {
  SmallVector<Crossing> crossings = listCrossings(graph, codecForEvaluation);
  auto counterpartOf = [&](Value input) -> Value {
    InputOp found = input ? graph.findInput(input.getDefiningOp<InputOp>().getName()) : InputOp();
    return found ? found.getResult() : Value();
  };
  // The same layers see the tensor, and what they predict for padding means nothing.
  for (Crossing &crossing : crossings) {
    const Crossing *like = std::ranges::find(trained, crossing.id, &Crossing::id);
    if (like == trained.end() || like->codec.reduction == Reduction::Svd)
      continue;
    Padding padding{counterpartOf(like->padding.mask), counterpartOf(like->padding.labels)};
    if (padding.mask && mayMask(padding.mask.getDefiningOp<InputOp>(), crossing.transfer) &&
        !padding.labels == !like->padding.labels)
      crossing.padding = padding;
  }
  return crossings;
}

} // namespace neb
