#include "passes/Passes.h"
#include "passes/schedule/Priorities.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_SCHEDULEPASS
#include "passes/Passes.h.inc"

namespace {

struct Schedule : impl::SchedulePassBase<Schedule> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    ScheduleKind kind = scheduleKindOf(module);
    for (GraphOp graph : module.getOps<GraphOp>()) {
      SmallVector<StageOp> stages(graph.getOps<StageOp>());
      int64_t count = stages.size();
      for (auto [i, stage] : llvm::enumerate(stages)) {
        stage.setPriority(priorityOf(kind, stage.getPhase(), count - 1 - i, count));
        stage.setYields(yields(kind, stage.getPhase()));
      }
    }
  }
};

} // namespace
} // namespace neb
