// Learns what a graph does with its masks by trying them.
#pragma once

#include "ir/semantics/Tensor.h"

#include <mlir/IR/Operation.h>

#include <map>

namespace neb {

/// Computes values that follow from the masks, such as attention's bias. Inputs are all ones, and
/// products, weights and buffers count as zeros.
class MaskProbe {
public:
  /// In the input `padded`, if there is one, each row has a single one at its start.
  explicit MaskProbe(mlir::Value padded = {}) : padded(padded) {}

  const Tensor &get(mlir::Value value);

  /// Attention gives a score below this no weight at all.
  static bool isBarred(double score) { return score < -1e3; }

private:
  std::vector<Tensor> compute(mlir::Operation *op);

  mlir::Value padded;
  std::map<mlir::Operation *, std::vector<Tensor>> known;
};

} // namespace neb
