// Follows a tensor's rows back to the inputs, to show that each depends on its own inputs alone.
// `ir/RowAxes.h` says what a row's stride is.
#pragma once

#include "ir/RowAxes.h"
#include "ir/semantics/Evaluate.h"

namespace neb {

class RowTracer {
public:
  explicit RowTracer(GraphOp graph);

  /// Whether `value` depends on an input that the data set gives.
  bool usesData(mlir::Value value) const { return fromData.contains(value); }

  /// Null if each row of `value` is one and the same function of that row's inputs. Otherwise the
  /// op at which that can no longer be shown.
  mlir::Operation *findMixing(mlir::Value value, int64_t stride);

  /// The shapes in which the ops that were followed see one row.
  std::vector<int64_t> listSizesOfOneRow() const;

  ConstantEvaluator constants;

private:
  /// Only positions may tell the rows apart: those that lead each row into its own share of a
  /// tensor.
  enum class Role { Operand, Position };
  /// A value that is yet to be followed, with its rows' stride.
  using Goal = std::tuple<mlir::Value, int64_t, Role>;

  /// These add the goals for an op's operands, or return false.
  bool follow(Goal goal);
  bool followAxis(mlir::Operation *op, RowAxis axis, Role role);
  bool followMatmul(MatmulOp op, RowAxis axis);
  bool followGather(GatherOp op, RowAxis axis);
  bool followScatter(ScatterOp op, RowAxis axis);
  bool require(mlir::Value value, RowAxis axis, Role role = Role::Operand);

  /// By how much `tensor` grows from each row to the next, if that is the same everywhere.
  std::optional<double> findGrowth(const Tensor &tensor, int64_t stride) const;
  /// If `indices` lead each row into its own share of an axis of `size`: the step of that axis.
  std::optional<int64_t> findOwnShare(mlir::Value indices, RowAxis axis, int64_t size);
  std::optional<Tensor> evaluateAtZero(mlir::Value value, bool mayAdd);

  int64_t rows;
  llvm::DenseSet<mlir::Value> fromData, fromKeys;
  /// The parts of positions that come from the data.
  llvm::DenseSet<mlir::Value> offsets;
  llvm::SetVector<Goal> goals;
};

} // namespace neb
