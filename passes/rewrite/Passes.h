// The passes of Passes.td.
#pragma once

#include "ir/Ops.h"

#include <mlir/Pass/Pass.h>

namespace neb {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "passes/rewrite/Passes.h.inc"

} // namespace neb
