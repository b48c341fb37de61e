#include "passes/Passes.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_SCHEDULEPASS
#include "passes/Passes.h.inc"

namespace {

/// What other clouds wait for goes first. Weight gradients come last and so fill the waits.
int64_t urgencyOf(Phase phase) {
  switch (phase) {
  case Phase::Norm:
  case Phase::Update:
    return 0;
  case Phase::InputGradient:
    return 1;
  case Phase::Forward:
  case Phase::Evaluation:
    return 2;
  case Phase::WeightGradient:
    return 3;
  }
  llvm_unreachable("every phase is handled");
}

struct Schedule : impl::SchedulePassBase<Schedule> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    int64_t mostSegments = 1;
    for (GraphOp graph : module.getOps<GraphOp>()) {
      // Within a phase, the stage nearer a micro-batch's end goes first, to free its memory.
      SmallVector<StageOp> stages(graph.getOps<StageOp>());
      int64_t count = stages.size();
      for (auto [i, stage] : llvm::enumerate(stages))
        stage.setPriority(urgencyOf(stage.getPhase()) * count + (count - 1 - i));
      mostSegments = std::max<int64_t>(mostSegments, llvm::count_if(stages, [](StageOp stage) {
                                         return stage.getPhase() == Phase::Forward;
                                       }));
    }

    auto schedule = findOp<ScheduleOp>(module);
    if (!schedule) {
      auto ops = OpBuilder::atBlockBegin(module.getBody());
      schedule = ScheduleOp::create(ops, module.getLoc(), 1, ScheduleKind::Auto, nullptr, nullptr);
    }
    // Behind a slow link every micro-batch may be under way. On fast ones, two for each segment
    // keep all busy, and more would only take memory.
    bool slow = llvm::any_of(module.getOps<LinkOp>(),
                             [](LinkOp link) { return link.getBandwidth() || link.getRtt(); });
    int64_t all = schedule.getMicroBatches();
    for (CloudOp cloud : module.getOps<CloudOp>())
      cloud.setInFlight(mostSegments == 1 ? 1 : slow ? all : std::min(all, 2 * mostSegments));
    schedule.setInFlight(findOp<CloudOp>(module).getInFlight());
  }
};

} // namespace
} // namespace neb
