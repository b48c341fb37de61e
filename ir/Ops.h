// The `neb` dialect. The .td files beside this one describe each op.
#pragma once

#include "ir/Notes.h"
#include "ir/Types.h"
#include "support/Codec.h"
#include "support/Precision.h"
#include "support/TensorNames.h"

#include <mlir/Bytecode/BytecodeOpInterface.h>
#include <mlir/IR/Builders.h>
#include <mlir/IR/BuiltinOps.h>
#include <mlir/Interfaces/InferTypeOpInterface.h>
#include <mlir/Interfaces/SideEffectInterfaces.h>

#include "ir/Dialect.h.inc"
#include "ir/Enums.h.inc"

#define GET_ATTRDEF_CLASSES
#include "ir/Attributes.h.inc"

#define GET_OP_FWD_DEFINES
#include "ir/Ops.h.inc"
#define GET_OP_CLASSES
#include "ir/Ops.h.inc"

namespace neb {

/// The module's first op of a kind that it holds once, or null.
template <typename Op>
Op findOp(mlir::ModuleOp module) {
  auto ops = module.getOps<Op>();
  return ops.empty() ? Op() : *ops.begin();
}

/// The graphs of one mode, smallest bucket first.
llvm::SmallVector<GraphOp> graphsOf(mlir::ModuleOp module, GraphMode mode);

/// The device that holds a stage's or a transfer's result, or empty for a graph's input.
llvm::StringRef deviceOf(mlir::Value value);

/// The variable that a `read`, `write` or `accumulate` names, or null for another op.
mlir::FlatSymbolRefAttr accessedVariable(mlir::Operation *op);

/// The link between two clouds or devices, or null.
LinkOp findLink(mlir::ModuleOp module, llvm::StringRef first, llvm::StringRef second);

} // namespace neb
