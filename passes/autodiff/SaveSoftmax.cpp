//   %y = attention %q, %k, %v              %y, %lse = attention %q, %k, %v
//   attention_grad %g of %q, %k, %v   =>   %mean = sum(%g * %y)
//                                          attention_grad %g of %q, %k, %v given %lse, %mean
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

void save(AttentionOp forward, AttentionGradOp gradient) {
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
  shareSoftmax(b, forward, gradient);
}

struct SaveSoftmax : impl::SaveSoftmaxPassBase<SaveSoftmax> {
  void runOnOperation() override {
    FailureOr<Route> route = readRoute(getOperation());
    if (failed(route))
      return signalPassFailure();
    auto traits = llvm::map_to_vector<1>(*route, [](DeviceOp device) { return traitsOf(device); });
    for (GraphOp graph : graphsOf(getOperation(), GraphMode::Train))
      for (AttentionGradOp gradient : graph.getOps<AttentionGradOp>())
        if (AttentionOp forward = findForward(gradient);
            forward && !traits[placeOf(gradient.getOperation()).segment].holdsScores)
          save(forward, gradient);
  }
};

} // namespace
} // namespace neb
