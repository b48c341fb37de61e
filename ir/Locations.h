// Places in a job or a model, as ops carry them and as messages show them.
#pragma once

#include <mlir/IR/Location.h>

namespace neb {

/// From `job.toml:12`, a file's name alone, or the `--set` that gave a key.
mlir::Location locationOf(mlir::MLIRContext *context, llvm::StringRef place);

/// `job.toml:12: ` or `node "/encoder/MatMul": `, or nothing for an unknown location.
std::string describePlace(mlir::Location location);

} // namespace neb
