// The passes of Passes.td.
#pragma once

#include "ir/Ops.h"

#include <mlir/Pass/Pass.h>
#include <mlir/Pass/PassManager.h>

namespace neb {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "passes/rewrite/Passes.h.inc"

/// Rewrites simplified forward graphs as the job asks. It runs before dropout is taken out of the
/// evaluation graphs, since a rewrite may add dropout.
inline void buildRewritePipeline(mlir::OpPassManager &passes) {
  // First, so that LoRA leaves the new factors to train in full.
  passes.addPass(createLowRankSplitPass());
  passes.addPass(createLoraPass());
}

} // namespace neb
