#include "passes/Cost.h"
#include "passes/Passes.h"
#include "passes/schedule/Footprint.h"
#include "passes/schedule/Priorities.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_FITTODEVICESPASS
#define GEN_PASS_DEF_SCHEDULEPASS
#include "passes/Passes.h.inc"

namespace {

/// The planner went by a sketch. The real stages may leave room for fewer micro-batches.
void fitWindows(ModuleOp module) {
  auto devices = llvm::filter_to_vector(module.getOps<DeviceOp>(), [](DeviceOp device) {
    return device.getMemory() && device.getInFlight();
  });
  if (devices.empty())
    return;
  llvm::StringMap<Footprint> footprints = measureFootprints(module);
  for (DeviceOp device : devices) {
    // A stage's working memory is only a guess here. The driver asks the backend where it matters.
    Footprint least = footprints[device.getName()];
    least.fixedBytes -= least.workingBytes;
    device.setInFlight(std::max<int64_t>(1, least.mostInFlight(device, *device.getInFlight())));
  }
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
  }
};

struct FitToDevices : impl::FitToDevicesPassBase<FitToDevices> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    for (GraphOp graph : module.getOps<GraphOp>())
      for (StageOp stage : graph.getOps<StageOp>())
        stage.setSecondsAttr(mlir::Builder(stage).getF64FloatAttr(estimateSeconds(stage)));
    if (auto pins = findOp<ScheduleOp>(module); pins && pins.choosesWindows())
      fitWindows(module);
  }
};

} // namespace
} // namespace neb
