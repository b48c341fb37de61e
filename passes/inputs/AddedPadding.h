// Where a bucket is wider than a split's tensors, the runtime pads them. The user never wrote those
// elements, so an index that is made of them is no fault.
#pragma once

#include "ir/Builder.h"

namespace neb {

class AddedPadding {
public:
  /// `mode` says which split is meant.
  explicit AddedPadding(GraphMode mode) : mode(mode) {}

  /// Flags the elements of `value` that are made from such padding, or gives null if none is. The
  /// ops for that stand right after those that they follow.
  mlir::Value in(mlir::Value value);

private:
  mlir::Value build(Builder &b, mlir::Operation *op);
  mlir::Value inInput(Builder &b, InputOp input) const;

  GraphMode mode;
  llvm::DenseMap<mlir::Value, mlir::Value> known;
};

} // namespace neb
