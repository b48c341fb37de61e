// Computations that operators of several families share.
#pragma once

#include "frontends/onnx/Operators.h"
#include "ir/Indices.h"

#include <cmath>

namespace neb::onnx_import {

using mlir::Value;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// `input` with axis `from` moved to position `to`.
Value moveAxis(Builder &b, Value input, int64_t from, int64_t to);

/// A shape of `rank` ones but for `size` at `axis`.
Shape shapeAlong(int64_t rank, int64_t axis, int64_t size);
/// The i64 indices along `axis` of `shape`, with size one on the other axes.
Value indicesAlong(Builder &b, Sizes shape, int64_t axis);

Value logSoftmax(Builder &b, Value input, int64_t axis);

/// Matrix products whose leading axes broadcast. Both operands have at least two axes.
Result<Value> batchedMatmul(Builder &b, Value lhs, Value rhs, bool transposeLhs = false,
                            bool transposeRhs = false);

/// Refuses constant indices that break the bounds, and notes the bounds on any others. The IR's own
/// ops would clamp them, so the result must take their place.
Result<Value> checkIndices(Node &node, Builder &b, Value indices, const IndexBounds &bounds);
/// The same for indices along an axis of `data`, which may count from its end.
Result<Value> checkIndices(Node &node, Builder &b, Value indices, Value data, int64_t axis);

/// `data[i][j][k]` with `indices[i][j][k]` in place of the index on `axis`.
Value gatherElements(Builder &b, Value data, Value indices, int64_t axis);

} // namespace neb::onnx_import
