// The device-independent half of compiling a stage: fusion, order and memory.
#pragma once

#include "backends/fusion/Grouping.h"
#include "backends/fusion/Lowering.h"
#include "support/Error.h"

#include <mlir/IR/OwningOpRef.h>

namespace neb::fusion {

struct Schedule {
  mlir::OwningOpRef<StageOp> stage; ///< A copy with composites replaced, which the calls point to.
  Graph graph;
  std::vector<Group> steps;
  int64_t scratchBytes = 0;

  /// The calls that a step makes: none if it is a kernel (see `buildKernel`), and several only if
  /// they are products with one left-hand side.
  llvm::SmallVector<const Call *, 1> callsOf(const Group &step) const;
  /// Where a tensor's first element lies.
  Place placeOf(const Tensor &tensor) const;
  /// Names a kernel in a profile, by the ops that it fuses.
  std::string describe(const Group &step) const;
};

Result<Schedule> scheduleStage(StageOp stage, ConstantPool &constants,
                               CallAbilities abilities = {});

} // namespace neb::fusion
