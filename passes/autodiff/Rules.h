// Gradient rules. They are attached to ops from outside, so the dialect knows nothing of them.
#pragma once

#include "ir/Builder.h"

namespace neb {

/// What a rule builds with.
class Pullback : public Builder {
public:
  using Builder::Builder;

  /// Whether a trained weight depends on this operand's gradient.
  virtual bool needs(Value operand) const = 0;
  /// Adds to an operand's gradient. One that is not needed is dropped, with the ops that made it.
  virtual void give(Value operand, Value gradient) = 0;
  /// Reports that this form of the op has no gradient.
  virtual void refuse(const llvm::Twine &form) = 0;

  /// The gradient of any of the op's results, or null if it has none.
  virtual Value gradientOf(Value result) = 0;

  /// That of its first.
  Value gradient;

protected:
  ~Pullback() = default;
};

} // namespace neb

#include "passes/autodiff/Differentiable.h.inc"

namespace neb {

template <typename Op, void (*Rule)(Op, Pullback &)>
struct RuleModel : Differentiable::ExternalModel<RuleModel<Op, Rule>, Op> {
  void pullBack(mlir::Operation *op, Pullback &pullback) const {
    Rule(llvm::cast<Op>(op), pullback);
  }
};

template <typename Op, void (*Rule)(Op, Pullback &)>
void attachRule(mlir::MLIRContext &context) {
  Op::template attachInterface<RuleModel<Op, Rule>>(context);
}

void attachElementwiseRules(mlir::MLIRContext &context);
void attachMovementRules(mlir::MLIRContext &context);
void attachReductionRules(mlir::MLIRContext &context);
void attachCompositeRules(mlir::MLIRContext &context);

} // namespace neb
