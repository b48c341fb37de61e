#include "passes/Passes.h"
#include "passes/schedule/Footprint.h"
#include "passes/schedule/Priorities.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_SCHEDULEPASS
#include "passes/Passes.h.inc"

namespace {

/// The planner went by a sketch. The real stages may leave room for fewer micro-batches.
void fitWindows(ModuleOp module) {
  auto clouds = llvm::filter_to_vector(module.getOps<CloudOp>(), [](CloudOp cloud) {
    return cloud.getMemory() && cloud.getInFlight();
  });
  if (clouds.empty())
    return;
  llvm::StringMap<Footprint> footprints = measureFootprints(module);
  for (CloudOp cloud : clouds)
    cloud.setInFlight(std::max<int64_t>(
        1, footprints[cloud.getName()].mostInFlight(cloud, *cloud.getInFlight())));
}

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
    if (auto pins = findOp<ScheduleOp>(module);
        pins && kind == ScheduleKind::Auto && !pins.getInFlight())
      fitWindows(module);
  }
};

} // namespace
} // namespace neb
