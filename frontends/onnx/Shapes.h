// Checks on the shapes and axes that a model states, made before any op is built from them.
#pragma once

#include "ir/Types.h"
#include "support/Error.h"

namespace neb::onnx_import {

using Sizes = llvm::ArrayRef<int64_t>;

/// Refuses negative sizes, and element counts that no machine holds and later sums could overflow.
Status checkShape(Sizes shape);

int64_t product(Sizes sizes);

/// `axis` counted from the start.
Result<int64_t> resolveAxis(int64_t axis, int64_t rank);
/// As `resolveAxis`, in the order given; no axis may come twice.
Result<Shape> resolveAxes(Sizes axes, int64_t rank);

/// The shape to which all of `values` broadcast. Null values are skipped.
Result<Shape> commonShape(llvm::ArrayRef<mlir::Value> values);
Status checkBroadcastsTo(mlir::Value value, Sizes shape);

Status checkRank(mlir::Value value, int64_t least, int64_t most = INT64_MAX);

} // namespace neb::onnx_import
