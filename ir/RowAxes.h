// Where a tensor keeps the rows of its batch.
//
// Reshapes merge the rows with other axes, so rows are known by their stride: element `i`, in
// row-major order, belongs to row `i / stride % rows`. Row `r` of `[rows, length, width]` has the
// stride `length * width`, and keeps it in `[rows * length, width]`. In `[length, rows, width]` it
// has the stride `width`.
#pragma once

#include "ir/Builder.h"

namespace neb {

/// How many elements lie between one index of `axis` and the next.
inline int64_t strideOf(llvm::ArrayRef<int64_t> shape, int64_t axis) {
  return mlir::ShapedType::getNumElements(shape.drop_front(axis + 1));
}

/// The axis that holds the rows, and how many of its indices lie between one row and the next.
struct RowAxis {
  int64_t index, step;

  /// Empty if no one axis of `shape` holds `rows` rows with this stride, or the stride is zero.
  static std::optional<RowAxis> find(llvm::ArrayRef<int64_t> shape, int64_t stride, int64_t rows);
  int64_t strideIn(llvm::ArrayRef<int64_t> shape) const { return strideOf(shape, index) * step; }
};

/// Follows the rows of a forward pass from its inputs. It knows only the values that exist when it
/// is made. Whether rows stay apart is for `RowTracer` to show.
class RowAxes {
public:
  explicit RowAxes(GraphOp graph);

  /// Zero if the value has no rows. Where no input leads to an answer, as for a table that is
  /// repeated for each row, a first axis of exactly as many indices is taken to hold them.
  int64_t operator[](mlir::Value value) const;

private:
  int64_t follow(mlir::OpOperand &operand, int64_t stride) const;

  int64_t rows;
  llvm::DenseMap<mlir::Value, int64_t> strides;
};

/// Random draws are keyed by row, so that they do not depend on how a batch is cut. This arranges a
/// tensor with one index of its first axis for each key. One without rows takes the first row's.
class KeyedRows {
public:
  KeyedRows(llvm::ArrayRef<int64_t> original, std::optional<RowAxis> axis, int64_t rows);
  KeyedRows(mlir::Value like, int64_t stride, int64_t rows)
      : KeyedRows(shapeOf(like), RowAxis::find(shapeOf(like), stride, rows), rows) {}

  Shape shape() const;
  mlir::Value arrange(Builder &b, mlir::Value tensor) const;
  mlir::Value restore(Builder &b, mlir::Value arranged) const;
  /// Those of the graph's `row_keys` that the arranged tensor takes.
  mlir::Value selectKeys(Builder &b, mlir::Value keys) const;

private:
  /// In `split` the rows are an axis of their own, and `order` brings that to the front.
  Shape original, split, order;
};

} // namespace neb
