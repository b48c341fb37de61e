// The passes of Passes.td.
#pragma once

#include "passes/replicate/Attributes.h"

#include <mlir/Pass/Pass.h>
#include <mlir/Pass/PassManager.h>

namespace neb {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "passes/replicate/Passes.h.inc"

/// Fits finished stages to their clouds' replicas. It changes nothing that another cloud or a
/// checkpoint sees, so it runs as a bundle is written, and the plan's hash does not cover it.
inline void buildReplicaPipeline(mlir::OpPassManager &passes) {
  passes.addPass(createSplitBackwardPass());
  passes.addPass(createSliceUpdatePass());
}

} // namespace neb
