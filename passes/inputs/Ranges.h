// The values that a tensor of integers can hold, given the extremes of one split of the data.
#pragma once

#include "ir/Ops.h"
#include "ir/semantics/Evaluate.h"

#include <llvm/IR/ConstantRange.h>

namespace neb {

struct Range {
  /// In 64 bits whatever the tensor's type, with true as one.
  llvm::ConstantRange values = llvm::ConstantRange::getFull(64);
  /// Whether it may also hold `kIgnoredLabel`, which would make `values` too wide to prove
  /// anything.
  bool hasNoLabel = false;
  /// If set, both ends of `values` do occur: where this input has its least and greatest value.
  InputOp witness;

  int64_t least() const { return values.getSignedMin().getSExtValue(); }
  int64_t most() const { return values.getSignedMax().getSExtValue(); }
  /// With `kIgnoredLabel`, if it may hold that.
  llvm::ConstantRange whole() const;
};

/// The values from `least` to `most`, both included.
llvm::ConstantRange between(int64_t least, int64_t most);

/// The IR must not lose ops while this lives.
class Ranges {
public:
  /// `mode` says which split is meant. With `trustsLimits`, an input of the data stays below its
  /// `limit`, since the runtime gives a graph no other rows.
  Ranges(GraphMode mode, bool trustsLimits, ConstantEvaluator &constants)
      : mode(mode), trustsLimits(trustsLimits), constants(constants) {}

  Range of(mlir::Value value);

private:
  Range compute(mlir::Value value);
  Range ofInput(InputOp input) const;
  Range ofUnary(UnaryOp op);
  Range ofBinary(BinaryOp op);
  Range ofCompare(CompareOp op);
  Range ofSelect(SelectOp op);
  /// The range of one of a `select`'s values, where the condition chooses it.
  Range ofBranch(mlir::Value branch, mlir::Value condition, bool holds);

  GraphMode mode;
  bool trustsLimits;
  ConstantEvaluator &constants;
  llvm::DenseMap<mlir::Value, Range> known;
};

} // namespace neb
