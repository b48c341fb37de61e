#include "passes/Passes.h"

using namespace mlir;

namespace neb {

SmallVector<GraphOp> graphsOf(ModuleOp module, GraphMode mode) {
  return llvm::filter_to_vector(module.getOps<GraphOp>(),
                                [&](GraphOp graph) { return graph.getMode() == mode; });
}

void eraseDeadOps(Block &block) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(block)))
    if (isOpTriviallyDead(&op))
      op.erase();
}

} // namespace neb
