#include "passes/Passes.h"

using namespace mlir;

namespace neb {

SmallVector<double> sharesOf(ArrayRef<GraphOp> graphs) {
  return llvm::map_to_vector(graphs, [&](GraphOp graph) {
    return graph.getShare().value_or(graph == graphs.back() ? 1 : 0);
  });
}

ScheduleKind scheduleKindOf(ModuleOp module) {
  auto schedule = findOp<ScheduleOp>(module);
  return schedule ? schedule.getKind() : ScheduleKind::Auto;
}

void eraseDeadOps(Block &block) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(block)))
    if (isOpTriviallyDead(&op))
      op.erase();
}

} // namespace neb
