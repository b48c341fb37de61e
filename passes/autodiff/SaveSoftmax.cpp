//   %y = attention %q, %k, %v              %y, %lse = attention %q, %k, %v
//   attention_grad %g of %q, %k, %v   =>   %mean = sum(%g * %y)
//                                          attention_grad %g of %q, %k, %v given %lse, %mean
//
// For a device that rounds its results, it is `given %lse output %y` wherever its library has that.
#include "ir/Attention.h"
#include "passes/Cost.h"
#include "passes/Passes.h"
#include "passes/Placement.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_SAVESOFTMAXPASS
#include "passes/Passes.h.inc"

namespace {

AttentionOp findForward(AttentionGradOp gradient) {
  auto settings = [](auto op) {
    return std::tuple(op.getQuery(), op.getKey(), op.getValue(), op.getBias(), op.getDropoutKeys(),
                      op.getScale(), op.getCausal(), op.getRate(), op.getStream(), op.getWindow(),
                      op.getCap(), placeOf(op.getOperation()).segment);
  };
  for (Operation *user : gradient.getQuery().getUsers())
    if (auto forward = dyn_cast<AttentionOp>(user);
        forward && settings(forward) == settings(gradient))
      return forward;
  return nullptr;
}

/// Lets `gradient` sum over the heads that share keys, in place of the ops that follow it.
void shareOutput(Builder &b, AttentionOp forward, AttentionGradOp gradient) {
  // The result is kept in the order in which the model goes on with it, and not a second time.
  Value output = forward.getResult();
  for (Operation *user : forward.getResult().getUsers())
    if (auto kept = dyn_cast<TransposeOp>(user); kept && kept->isBeforeInBlock(gradient))
      output = kept;
  if (auto kept = output.getDefiningOp<TransposeOp>())
    output = b.create<TransposeOp>(forward.getResult().getType(), kept,
                                   inversePermutation(kept.getPermutation()));
  gradient.getLogSumExpMutable().assign(forward.getLogSumExp());
  gradient.getOutputMutable().assign(output);

  for (int index : {1, 2}) {
    Value result = gradient.getResult(index), sum = result;
    Type summed = gradient->getOperand(1 + index).getType();
    if (result.getType() == summed)
      continue;
    while (!sum.use_empty() && !sum.getDefiningOp<ReduceOp>())
      sum = sum.user_begin()->getResult(0);
    result.setType(summed);
    b.ops.setInsertionPointAfter(gradient);
    if (sum != result)
      sum.replaceAllUsesWith(b.reshape(b.transpose(result, {0, 2, 1, 3}), shapeOf(sum)));
  }
}

void save(AttentionOp forward, AttentionGradOp gradient, const Traits &traits) {
  PlacingBuilder ops(forward.getContext());
  Builder b(ops, forward.getLoc());
  ops.setInsertionPoint(forward);
  ops.place = placeOf(forward.getOperation());
  if (!forward.getLogSumExp()) {
    AttentionOp saving = buildAttention(b, gradient);
    forward.getResult().replaceAllUsesWith(saving.getResult());
    std::exchange(forward, saving).erase();
  }
  ops.setInsertionPoint(gradient);
  ops.place = placeOf(gradient.getOperation());
  if (traits.roundsResults && hasCommonForm(gradient) && !gradient.getBiasGradient())
    shareOutput(b, forward, gradient);
  else
    shareSoftmax(b, forward, gradient);
}

struct SaveSoftmax : impl::SaveSoftmaxPassBase<SaveSoftmax> {
  void runOnOperation() override {
    FailureOr<Route> route = readRoute(getOperation());
    if (failed(route))
      return signalPassFailure();
    auto traits = llvm::map_to_vector<1>(*route, [](DeviceOp device) { return traitsOf(device); });
    for (GraphOp graph : graphsOf(getOperation(), GraphMode::Train)) {
      for (AttentionGradOp gradient : graph.getOps<AttentionGradOp>()) {
        const Traits &own = traits[placeOf(gradient.getOperation()).segment];
        if (AttentionOp forward = findForward(gradient);
            forward && !own.holdsScores && !gradient.getLogSumExp())
          save(forward, gradient, own);
      }
      eraseDeadOps(*graph.getBody());
    }
  }
};

} // namespace
} // namespace neb
