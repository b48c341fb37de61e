// Joins programs that were compiled apart.
#pragma once

#include "ir/Ops.h"

namespace neb {

/// One module with the clouds, variables and graphs of all `parts`, which are outlined and share no
/// cloud. The graphs of part `i` take data set `i`. Links between the parts are left to the caller.
mlir::OwningOpRef<mlir::ModuleOp> linkModules(llvm::ArrayRef<mlir::ModuleOp> parts);

} // namespace neb
