// Cuts a stage into smaller stages that the host and the NPU run in turn.
#pragma once

#include "backends/npu/Program.pb.h"
#include "ir/Ops.h"

#include <memory>
#include <vector>

namespace neb::npu {

struct Part {
  /// Holds the part's stage, whose operands are this block's arguments.
  std::unique_ptr<mlir::Block> holder;
  /// Complete but for what only compiling it can tell.
  format::Part call;

  StageOp stage() const { return llvm::cast<StageOp>(holder->front()); }
};

struct SplitStage {
  std::vector<Part> parts;
  uint64_t scratchBytes = 0; ///< For the tensors between the parts.
};

SplitStage splitStage(StageOp stage);

} // namespace neb::npu
