// The rewrite rules of both passes, and what they share for matching.
#pragma once

#include "ir/Builder.h"

#include <mlir/IR/PatternMatch.h>

namespace neb::simplify {

using mlir::Value;

/// A rule returns the value that replaces its op's result, or null. It creates ops only once it
/// knows that it applies.
template <typename Op>
using Rule = Value (*)(Op op, Builder &b);

/// The rules for each kind of op, tried in the order in which they were added.
class RuleSet {
public:
  /// A rule for `Operation *` applies to every op with one result.
  template <typename Op>
  void add(Rule<Op> rule) {
    rules.push_back([rule](mlir::Operation *op, Builder &b) -> Value {
      if constexpr (std::is_pointer_v<Op>)
        return rule(op, b);
      else
        return llvm::isa<Op>(op) ? rule(llvm::cast<Op>(op), b) : nullptr;
    });
  }

  /// Rewrites until no rule applies, and says whether anything changed.
  bool applyTo(GraphOp graph) const;

private:
  std::vector<std::function<Value(mlir::Operation *, Builder &)>> rules;
};

void addFoldingRules(RuleSet &rules);
void addArithmeticRules(RuleSet &rules);
void addMovementRules(RuleSet &rules);
void addActivationRules(RuleSet &rules);
void addNormalizationRules(RuleSet &rules);
void addAttentionRules(RuleSet &rules);
void addRotaryRules(RuleSet &rules);
void addRoutingRules(RuleSet &rules);

/// Models copy each head of keys and values for the heads of queries that share it. This lets
/// attention take them as they were, and says whether there was any.
bool shareHeads(GraphOp graph);

/// Marks attention as causal or windowed where its bias says so, and says whether there was any.
bool findBandedAttention(GraphOp graph);

/// A score at or below this gives its key no weight. Exporters write anything from here down to
/// minus infinity.
constexpr double kBlockedScore = -1e4;

/// The number that fills `value`, if it is such a constant. True is one.
std::optional<double> matchSplat(Value value);
inline bool isSplat(Value value, double number) { return matchSplat(value) == number; }

/// The operand of a unary op of this kind, or null.
Value matchUnary(Value value, UnaryKind kind);
BinaryOp matchBinary(Value value, BinaryKind kind);
/// The operand of a reduction of this kind over the last axis alone, or null.
Value matchRowReduction(Value value, ReduceKind kind);
Value skipBroadcast(Value value);

/// Both orders of a commutative op's operands.
inline std::array<std::pair<Value, Value>, 2> eitherOrder(BinaryOp op) {
  return {{{op.getLhs(), op.getRhs()}, {op.getRhs(), op.getLhs()}}};
}

/// Whether each element of the result depends on the operands' elements at its own index alone.
inline bool isElementwise(mlir::Operation *op) {
  return llvm::isa<UnaryOp, BinaryOp, CompareOp, SelectOp, ConvertOp>(op);
}

/// A copy of `op` with other operands, whose result has `shape`.
Value cloneWith(Builder &b, mlir::Operation *op, mlir::ValueRange operands,
                llvm::ArrayRef<int64_t> shape);

/// The permutation of `rank` axes that swaps the last two.
Shape swapLastTwo(int64_t rank);

/// Equal but for the rounding of a constant that was written with few digits or stored in 16 bits.
bool isClose(double value, double expected);

/// A tree of float multiplications, whatever its order and brackets.
struct Product {
  /// A value with other uses stays one factor, unless it is `root` itself.
  explicit Product(Value root);

  /// Replaces two factors by `merged`, and multiplies all out.
  Value rebuild(Builder &b, Value first, Value second, Value merged) const;

  double coefficient = 1;
  llvm::SmallVector<Value> factors;
};

} // namespace neb::simplify
