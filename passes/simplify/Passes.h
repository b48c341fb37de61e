// The passes of Passes.td.
#pragma once

#include "ir/Ops.h"

#include <mlir/Pass/Pass.h>
#include <mlir/Pass/PassManager.h>

namespace neb {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "passes/simplify/Passes.h.inc"

/// Raising matches only the simplified form of each composite, and leaves the graph simplified.
inline void buildSimplifyPipeline(mlir::OpPassManager &passes) {
  passes.addPass(createSimplifyPass());
  passes.addPass(createRaisePass());
}

} // namespace neb
