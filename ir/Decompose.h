// The definition of each composite and codec op by simpler ones.
#pragma once

#include "ir/Builder.h"

namespace neb {

/// Replaces `op` by simpler ops, which may be composites themselves, and returns true. Leaves a
/// primitive op or `svd` alone and returns false.
bool decompose(mlir::Operation *op);

/// Decomposes everything under `root` down to primitives, but for the ops that `keep` accepts.
void decomposeAll(mlir::Operation *root, llvm::function_ref<bool(mlir::Operation *)> keep);

// Parts that the definitions share with the gradient rules.

/// A norm's result before its scale and bias, and the factor that normalised each row.
struct Normalized {
  mlir::Value values;
  mlir::Value inverseDeviation;
};
Normalized buildNormalized(Builder &b, mlir::Value input, double epsilon, bool centered);

/// GELU is `x * gate(x)`.
mlir::Value buildGeluGate(Builder &b, mlir::Value input, bool approximate);
constexpr double kGeluTanhScale = 0.7978845608028654; // sqrt(2 / pi)
constexpr double kGeluTanhCubic = 0.044715;

/// Whether each class on the last axis of `logits` is the one that `labels` names.
mlir::Value buildOneHot(Builder &b, mlir::Value logits, mlir::Value labels);

/// `[-x2, x1]`, of the two halves of the last axis.
mlir::Value buildQuarterTurn(Builder &b, mlir::Value input);

/// The gradient of softmax's input, from its result and that result's gradient.
mlir::Value buildSoftmaxGradient(Builder &b, mlir::Value result, mlir::Value gradient);

/// `deriveKey` of `support/Random.h`, on tensors of `i32`.
mlir::Value buildDerivedKey(Builder &b, mlir::Value key, Operand counter);
/// The key of each element of `shape`, as `neb.dropout` describes it.
mlir::Value buildElementKeys(Builder &b, mlir::Value rowKeys, uint32_t stream,
                             llvm::ArrayRef<int64_t> shape);

} // namespace neb
