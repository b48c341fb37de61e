#include "passes/Stages.h"

#include "passes/Passes.h"

using namespace mlir;

namespace neb {

StageOp buildStage(Builder &b, Phase phase, const Twine &name, StringRef device,
                   ValueRange operands, function_ref<Values(ValueRange)> buildBody) {
  auto stage = b.create<StageOp>(TypeRange(), phase, name.str(), device, ValueRange());
  OpBuilder::InsertionGuard guard(b.ops);
  b.ops.createBlock(&stage.getRegion());
  b.create<YieldOp>(buildBody(takeIn(b, operands)));
  eraseDeadOps(*stage.getBody());
  return retypeStage(stage, {});
}

Values takeIn(Builder &b, ValueRange values) {
  Block *body = b.ops.getInsertionBlock();
  cast<StageOp>(body->getParentOp()).getInputsMutable().append(values);
  return llvm::map_to_vector(
      values, [&](Value value) -> Value { return body->addArgument(value.getType(), b.loc); });
}

StageOp firstStageOf(GraphOp update, StringRef device) {
  for (StageOp stage : update.getOps<StageOp>())
    if (stage.getDevice() == device)
      return stage;
  auto ops = OpBuilder::atBlockEnd(update.getBody());
  Builder b(ops, update.getLoc());
  return buildStage(b, Phase::Norm, "norm." + device, device, {},
                    [](ValueRange) { return Values(); });
}

StageOp retypeStage(StageOp stage, ValueRange kept) {
  OpBuilder ops(stage);
  auto retyped = StageOp::create(ops, stage.getLoc(), stage.getBody()->back().getOperandTypes(),
                                 stage.getInputs(), stage->getAttrs());
  retyped.getRegion().takeBody(stage.getRegion());
  for (auto [old, result] : llvm::zip(kept, retyped.getResults()))
    old.replaceAllUsesWith(result);
  stage.erase();
  return retyped;
}

} // namespace neb
