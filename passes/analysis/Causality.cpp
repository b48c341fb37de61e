#include "passes/analysis/Causality.h"

#include "passes/Placement.h"
#include "passes/analysis/MaskProbe.h"

using namespace mlir;

namespace neb {
namespace {

/// Whether the first query is barred from the second key, in rows without padding. The probe's
/// zeros at worst make attention look causal that is not.
bool barsSecondKey(Value scores, MaskProbe &probe) {
  return shapeOf(scores).back() > 1 && MaskProbe::isBarred(probe.get(scores).reals[1]);
}

bool isCausal(AttentionOp attention, MaskProbe &probe) {
  if (attention.getCausal())
    return true;
  if (!attention.getBias() || shapeOf(attention.getKey())[2] < 2)
    return false;
  Value bias = attention.getBias();
  if (auto broadcast = bias.getDefiningOp<BroadcastOp>())
    bias = broadcast.getInput();
  return barsSecondKey(bias, probe);
}

/// Attention that was not raised shows as a softmax over a square of positions.
bool isCausal(SoftmaxOp softmax, MaskProbe &probe) {
  ArrayRef<int64_t> shape = shapeOf(softmax);
  return shape.size() > 2 && shape.back() == shape.end()[-2] &&
         barsSecondKey(softmax.getInput(), probe);
}

} // namespace

DenseSet<Value> findCausalValues(GraphOp graph) {
  auto forward = llvm::make_filter_range(
      *graph.getBody(), [](Operation &op) { return placeOf(&op).phase == Phase::Forward; });
  MaskProbe probe;
  DenseSet<Value> after, before;
  for (Operation &op : forward) {
    auto attention = dyn_cast<AttentionOp>(op);
    auto softmax = dyn_cast<SoftmaxOp>(op);
    bool causal = attention ? isCausal(attention, probe)
                  : softmax ? isCausal(softmax, probe)
                            : isa<GatedDeltaOp>(op);
    if (causal)
      before.insert(op.getOperand(0));
    if (causal || llvm::any_of(op.getOperands(), [&](Value each) { return after.contains(each); }))
      after.insert_range(op.getResults());
  }
  for (Operation &op : llvm::reverse(forward)) {
    if (llvm::none_of(op.getResults(), [&](Value each) { return before.contains(each); }))
      continue;
    before.insert_range(isa<AttentionOp>(op) ? op.getOperands().take_front() : op.getOperands());
  }
  after.insert_range(before);
  return after;
}

} // namespace neb
