// The `neb` dialect. The .td files beside this one describe each op.
#pragma once

#include "ir/Types.h"
#include "support/Codec.h"

#include <mlir/Bytecode/BytecodeOpInterface.h>
#include <mlir/IR/Builders.h>
#include <mlir/IR/BuiltinOps.h>
#include <mlir/Interfaces/InferTypeOpInterface.h>
#include <mlir/Interfaces/SideEffectInterfaces.h>

#include "ir/Dialect.h.inc"
#include "ir/Enums.h.inc"

#define GET_OP_FWD_DEFINES
#include "ir/Ops.h.inc"
#define GET_OP_CLASSES
#include "ir/Ops.h.inc"

namespace neb {

/// The names by which graphs and the runtime exchange tensors.
constexpr llvm::StringLiteral kLabelsInput = "labels";
constexpr llvm::StringLiteral kRowWeightsInput = "row_weights";
constexpr llvm::StringLiteral kRowKeysInput = "row_keys";

/// The attributes that place an op until stages are outlined; see `Placement.h`.
constexpr llvm::StringLiteral kSegmentAttr = "neb.segment";
constexpr llvm::StringLiteral kPhaseAttr = "neb.phase";

/// On the module: "tf32" or "bf16", unless the job trains in fp32.
constexpr llvm::StringLiteral kPrecisionAttr = "neb.precision";

/// The module's first op of a kind that it holds once, or null.
template <typename Op>
Op findOp(mlir::ModuleOp module) {
  auto ops = module.getOps<Op>();
  return ops.empty() ? Op() : *ops.begin();
}

/// The variable that a `read`, `write` or `accumulate` names, or null for another op.
mlir::FlatSymbolRefAttr accessedVariable(mlir::Operation *op);

/// The link between two clouds or devices, or null.
LinkOp findLink(mlir::ModuleOp module, llvm::StringRef first, llvm::StringRef second);

} // namespace neb
