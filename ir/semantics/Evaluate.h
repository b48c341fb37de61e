// What each tensor op computes. Constant folding and the reference backend both rest on this, so
// it is written to be read, in double precision and with no thought of speed.
#pragma once

#include "ir/semantics/Tensor.h"
#include "support/Error.h"

#include <map>

namespace neb {

using Tensors = std::vector<Tensor>;

/// Whether `op` is a function of its operands alone, and so one that `evaluate` takes.
bool isTensorOp(mlir::Operation *op);

/// The results of a tensor op, given the values of its operands.
Result<Tensors> evaluate(mlir::Operation *op, llvm::ArrayRef<const Tensor *> operands);

/// Finds the values that depend on no input and no variable, and remembers them. The IR must not
/// lose ops while this lives.
class ConstantEvaluator {
public:
  /// The value, valid as long as this object, or null if it is not a constant.
  const Tensor *get(mlir::Value value);
  /// Whether `get` would find a value; this computes nothing.
  bool isConstant(mlir::Value value);

private:
  llvm::DenseMap<mlir::Operation *, bool> constantOps;
  std::map<mlir::Operation *, Tensors> results;
};

} // namespace neb
