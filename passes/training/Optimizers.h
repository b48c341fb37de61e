// The optimizers, as IR. Their arithmetic and the names of their state are those of `torch.optim`.
#pragma once

#include "ir/Builder.h"

#include <functional>

namespace neb {

/// Declares a weight's optimizer state, and builds the weight's update from its gradient, which is
/// `sum` times the scalar `factor`.
using UpdateRule =
    std::function<void(VariableOp weight, mlir::Value sum, mlir::Value factor, bool decays)>;

/// Builds the scalars that all weights share. `step` counts from one. The rule keeps using `b` and
/// `symbols`.
UpdateRule buildUpdateRule(Builder &b, mlir::SymbolTable &symbols, OptimizerOp optimizer,
                           mlir::Value learningRate, mlir::Value step);

} // namespace neb
