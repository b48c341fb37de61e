// Finds the values that loss scaling multiplies.
#pragma once

#include "ir/Ops.h"

namespace neb::npu {

/// Whether `op` gives the gradient of the loss itself, from which the backward pass starts.
bool isSeed(mlir::Operation *op);

/// For each operand of `stage`, whether it comes from the seed.
llvm::SmallVector<bool> findGradientOperands(StageOp stage);

/// The values of a stage's body that come from the seed.
class Gradients {
public:
  Gradients(mlir::Block &body, llvm::ArrayRef<bool> areArgumentsGradients);

  bool contains(mlir::Value value) const { return values.contains(value); }

  /// Whether multiplying all gradients among the operands by one factor does the same to the
  /// result. So it is for the backward pass, but not for a codec.
  bool isLinear(mlir::Operation *op) const;

private:
  llvm::DenseSet<mlir::Value> values;
};

} // namespace neb::npu
