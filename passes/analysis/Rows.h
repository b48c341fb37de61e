// Finds out whether a batch may be cut into micro-batches.
//
// It may if every row is computed from its own inputs by the same function, and the loss is a mean
// of the results. In-batch negatives break the first rule; a sum or a root of a mean, the second.
#pragma once

#include "ir/Ops.h"

#include <optional>
#include <vector>

namespace neb {

struct RowUse {
  enum class Fault { None, MixesRows, IsNoMean };

  /// It is `None` only where that can be shown.
  Fault fault = Fault::None;
  mlir::Operation *culprit = nullptr;
  /// The constants that the graph computes with, a mean's factor taken for one row.
  std::vector<double> numbers;
  /// The shapes in which its ops see one row.
  std::vector<int64_t> sizes;

  /// One graph cannot show that a constant or a size is its number of rows. One with other rows
  /// does.
  bool computesAlike(const RowUse &other) const;
};

/// `graph` has several rows. `loss` is null unless the graph gives its loss as one number; outputs
/// whose first axis is the rows' are checked too.
RowUse analyzeRows(GraphOp graph, mlir::Value loss);

/// A loss of the form `factor * sum / count`, where the count follows from the data alone.
struct CountedMean {
  mlir::Value sum, count;
  double factor = 1;
};

std::optional<CountedMean> matchCountedMean(GraphOp graph, mlir::Value loss);

} // namespace neb
