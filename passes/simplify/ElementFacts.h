// Proves what a tensor holds from the ops that compute it. Masks and their indices grow with the
// square of the sequence, so they are reasoned about in time and memory that grow with its length.
#pragma once

#include "ir/semantics/Evaluate.h"

namespace neb::simplify {

/// The diagonals of a tensor's matrices whose column minus row is from `least` to `most`.
struct Band {
  /// Beyond any tensor, and still safe to negate and shift.
  static constexpr int64_t kFar = int64_t{1} << 60;
  int64_t least = -kFar, most = kFar;

  auto operator<=>(const Band &) const = default;
};
constexpr Band kEverywhere;

/// The element at `index` is `first + sum(steps[axis] * index[axis])`. All of these are whole
/// numbers that the tensor's type holds exactly, and an axis of size one has a step of zero.
struct Affine {
  double first = 0;
  llvm::SmallVector<double, 4> steps;

  std::optional<Affine> reshaped(llvm::ArrayRef<int64_t> from, llvm::ArrayRef<int64_t> to) const;
  /// The least and the greatest element within `band`.
  std::pair<double, double> extremes(llvm::ArrayRef<int64_t> shape, Band band) const;
};

/// Whether `value` can differ between two bands in a way that a row or a column cannot.
bool spansBothAxes(mlir::Value value);
/// Whether each element of the result comes from the same place in its operands' matrices.
bool keepsPlaces(mlir::Operation *op);

/// An empty answer means "not shown". The IR must not lose ops while this lives.
class ElementFacts {
public:
  /// The one number that `value` holds throughout `band`. That of a constant is exact. Data
  /// is taken to be finite, so that zero times it is zero.
  std::optional<double> uniform(mlir::Value value, Band band);
  std::optional<Affine> affine(mlir::Value value);
  bool isConstant(mlir::Value value) { return evaluator.isConstant(value); }

private:
  std::optional<double> inferUniform(mlir::Operation *op, Band band);
  std::optional<double> combineUniform(mlir::Operation *op, Band band);
  std::optional<double> inspectOpaque(mlir::Value value, Band band);
  std::optional<Affine> inferAffine(mlir::Operation *op);
  /// The constant `value`, unless that means computing a tensor of more than `limit` elements.
  const Tensor *evaluateWithin(mlir::Value value, int64_t limit);

  ConstantEvaluator evaluator;
  std::map<std::pair<void *, Band>, std::optional<double>> uniforms;
  llvm::DenseMap<mlir::Value, std::optional<Affine>> affines;
};

} // namespace neb::simplify
