#include "ir/Decompose.h"
#include "passes/Passes.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_DRAWMASKSPASS
#include "passes/Passes.h.inc"

namespace {

/// Between the streams of the model's dropout and those of LoRA's.
constexpr uint32_t kChoiceStream = 3U << 28;
constexpr uint32_t kFateStream = kChoiceStream + 1;
constexpr uint32_t kTokenStream = kChoiceStream + 2;

/// BERT's shares of the chosen tokens. The rest stay as they are.
constexpr double kMaskedShare = 0.8;
constexpr double kRandomShare = 0.1;

/// A draw has so many bits, which leaves it positive and lets a probability of one fit an `i32`.
constexpr int kDrawBits = 30;

LogicalResult drawMasks(GraphOp graph, InputOp maskable, MaskRuleAttr rule) {
  InputOp ids = graph.findInput(rule.getIds()), labels = graph.findInput(rule.getLabels());
  // Any id may now become a label. And what is drawn here meets no other check of its bounds.
  int64_t limit =
      std::min(ids.getLimit().value_or(INT64_MAX), labels.getLimit().value_or(INT64_MAX));
  if (rule.getMaskId() >= limit)
    return emitError(maskable.getLoc())
           << "the mask token has the id " << rule.getMaskId() << ", but the model knows only "
           << limit << " tokens; was the data made for another model or tokenizer?";
  if (limit < INT64_MAX)
    ids.setLimit(limit);

  SmallVector<OpOperand *> idUses(llvm::make_pointer_range(ids->getUses()));
  SmallVector<OpOperand *> labelUses(llvm::make_pointer_range(labels->getUses()));
  auto keys = getBatchInput(graph, kRowKeysInput).getDefiningOp<InputOp>();
  for (InputOp input : {maskable, keys, labels, ids})
    if (Operation *first = &graph.getBody()->front(); first != input)
      input->moveBefore(first);
  OpBuilder ops(maskable->getNextNode());
  Builder b(ops, maskable.getLoc());
  auto draw = [&](uint32_t stream) {
    return b.binary(BinaryKind::Shr, buildElementKeys(b, keys, stream, shapeOf(ids)),
                    32 - kDrawBits);
  };
  auto isBelow = [&](Value bits, double share) {
    return b.compare(Predicate::Lt, bits, std::ldexp(share, kDrawBits));
  };

  Type id = elementTypeOf(ids);
  Value original = b.select(b.compare(Predicate::Ge, labels, 0), b.convert(labels, id), ids);
  Value isChosen = b.binary(BinaryKind::And, maskable,
                            isBelow(draw(kChoiceStream), rule.getProbability().getValueAsDouble()));
  Value fate = draw(kFateStream);
  Value random = b.binary(BinaryKind::Rem, draw(kTokenStream),
                          static_cast<double>(std::min(rule.getVocabulary(), limit)));
  Value shown =
      b.select(isBelow(fate, kMaskedShare + kRandomShare), b.convert(random, id), original);
  shown = b.select(isBelow(fate, kMaskedShare), static_cast<double>(rule.getMaskId()), shown);

  Value newIds = b.select(isChosen, shown, original);
  Value newLabels = b.select(isChosen, b.convert(original, elementTypeOf(labels)),
                             static_cast<double>(kIgnoredLabel));
  for (OpOperand *use : idUses)
    use->set(newIds);
  for (OpOperand *use : labelUses)
    use->set(newLabels);
  return success();
}

struct DrawMasks : impl::DrawMasksPassBase<DrawMasks> {
  void runOnOperation() override {
    for (GraphOp graph : getOperation().getOps<GraphOp>()) {
      for (InputOp input : llvm::to_vector(graph.getOps<InputOp>())) {
        MaskRuleAttr rule = input.getMaskRuleAttr();
        input.removeMaskRuleAttr();
        if (rule && graph.getMode() == GraphMode::Train && failed(drawMasks(graph, input, rule)))
          return signalPassFailure();
      }
    }
  }
};

} // namespace
} // namespace neb
