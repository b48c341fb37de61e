// The ops by which a loss looks beyond its own micro-batch, or back to the start of training.
#pragma once

#include "ir/Builder.h"

namespace neb {

/// How many times as many real rows the whole batch has as this micro-batch.
mlir::Value buildBatchFactor(Builder &b, GraphOp graph);

/// In a module without `neb.rows`, the graph's own rows are the whole batch. Each use in a model
/// has its own `table`, which is not negative.
mlir::Value buildWholeBatch(Builder &b, GraphOp graph, mlir::Value input, int64_t table);

/// The sum of a scalar over all micro-batches of the batch.
mlir::Value buildBatchSum(Builder &b, GraphOp graph, mlir::Value scalar);

mlir::Value buildAtStart(Builder &b, GraphOp graph, mlir::Value input, int64_t table);

bool looksBeyondRows(GraphOp graph);

/// `rows`, with zeros for those whose index is negative. These only fill their micro-batch up.
mlir::Value buildWithoutFillers(Builder &b, mlir::Value rows, mlir::Value indices);

} // namespace neb
