#include "passes/Passes.h"
#include "passes/replicate/SplitStage.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_SPLITBACKWARDPASS
#include "passes/Passes.h.inc"

namespace {

/// Deals out the accumulators that have no part yet, in the order in which they are complete.
void chooseParts(StageOp stage, DenseMap<Attribute, int> &parts) {
  int64_t total = 0, filled = 0;
  for (AccumulateOp store : stage.getOps<AccumulateOp>())
    total += sizeOf(store.getValue());
  int part = 0;
  for (AccumulateOp store : stage.getOps<AccumulateOp>()) {
    // A large tensor, such as an embedding's, is not to hold back those before it.
    int64_t size = sizeOf(store.getValue());
    if (filled > 0 && std::max(filled, size) * kBackwardParts >= total) {
      ++part;
      filled = 0;
    }
    filled += size;
    // The loss's sums go first, or the logits would have to wait for them.
    parts.try_emplace(store.getVariableAttr(), rankOf(store.getValue()) == 0 ? 0 : part);
  }
}

struct SplitBackward : impl::SplitBackwardPassBase<SplitBackward> {
  void runOnOperation() override {
    DenseMap<Attribute, int> parts;
    for (GraphOp graph : graphsOf(getOperation(), GraphMode::Train)) {
      for (StageOp stage : llvm::to_vector(graph.getOps<StageOp>())) {
        if (stage.getPhase() != Phase::WeightGradient || replicasOf(stage) == 1)
          continue;
        chooseParts(stage, parts);
        splitStage(stage, [&](Operation *store) { return parts.lookup(accessedVariable(store)); });
      }
    }
  }
};

} // namespace
} // namespace neb
