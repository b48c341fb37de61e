// Writes tensor arithmetic compactly, with inferred types and NumPy's broadcasting.
#pragma once

#include "ir/Ops.h"

namespace neb {

/// An operand of elementwise arithmetic: a tensor, or a number that takes the other's type.
struct Operand {
  template <typename T>
    requires std::is_convertible_v<T, mlir::Value>
  Operand(T tensor) : tensor(tensor) {}
  Operand(double number) : number(number) {}
  Operand(int number) : number(number) {}

  mlir::Value tensor;
  double number = 0;
};

/// Creates ops at an `OpBuilder`'s insertion point, all with one location. Operands must fit
/// their op, so a caller with a user's shapes checks them first. An op that would change nothing
/// is left out. Axes may be negative, to count from the end.
class Builder {
public:
  using Value = mlir::Value;
  using Sizes = llvm::ArrayRef<int64_t>;

  Builder(mlir::OpBuilder &ops, mlir::Location loc) : ops(ops), loc(loc) {}

  template <typename Op, typename... Args>
  Op create(Args &&...args) {
    return Op::create(ops, loc, std::forward<Args>(args)...);
  }

  Value constant(mlir::DenseElementsAttr elements);
  Value splat(Sizes shape, mlir::Type element, double number);
  Value splatLike(Value like, double number);
  Value iota(Sizes shape, mlir::Type element, int64_t axis);

  Value unary(UnaryKind kind, Value input);
  Value binary(BinaryKind kind, Operand lhs, Operand rhs);
  Value add(Operand lhs, Operand rhs) { return binary(BinaryKind::Add, lhs, rhs); }
  Value sub(Operand lhs, Operand rhs) { return binary(BinaryKind::Sub, lhs, rhs); }
  Value mul(Operand lhs, Operand rhs) { return binary(BinaryKind::Mul, lhs, rhs); }
  Value div(Operand lhs, Operand rhs) { return binary(BinaryKind::Div, lhs, rhs); }
  Value max(Operand lhs, Operand rhs) { return binary(BinaryKind::Max, lhs, rhs); }
  Value min(Operand lhs, Operand rhs) { return binary(BinaryKind::Min, lhs, rhs); }
  Value compare(Predicate predicate, Operand lhs, Operand rhs);
  Value select(Value condition, Operand onTrue, Operand onFalse);
  Value convert(Value input, mlir::Type element);

  Value reshape(Value input, Sizes shape);
  Value unsqueeze(Value input, int64_t axis);
  Value transpose(Value input, Sizes permutation);
  /// Adds leading axes as needed.
  Value broadcast(Value input, Sizes shape);
  /// Without `steps`, each is one.
  Value slice(Value input, Sizes starts, Sizes shape, Sizes steps = {});
  Value sliceAxis(Value input, int64_t axis, int64_t start, int64_t size);
  Value pad(Value input, Sizes starts, Sizes shape, Sizes steps = {});
  Value concat(mlir::ValueRange inputs, int64_t axis);
  Value gather(Value input, Value indices, int64_t axis);
  Value scatter(ScatterKind kind, Value input, Value indices, Value updates, int64_t axis);

  /// Reduced axes keep size one.
  Value reduce(ReduceKind kind, Value input, Sizes axes);
  Value sum(Value input, Sizes axes) { return reduce(ReduceKind::Sum, input, axes); }
  Value mean(Value input, Sizes axes);
  /// Sums over all that a broadcast from `shape` would repeat; an empty shape gives a scalar.
  Value sumTo(Value input, Sizes shape);
  Value argmax(Value input, int64_t axis);
  Value matmul(Value lhs, Value rhs, bool transposeLhs = false, bool transposeRhs = false);

  Value routedMatmul(Value lhs, Value rhs, Value choices, bool transposeRhs);
  Value read(VariableOp variable);

  mlir::OpBuilder &ops;
  mlir::Location loc;

private:
  std::pair<Value, Value> align(Operand lhs, Operand rhs, Sizes atLeast = {});
};

/// One of the graph's `row_*` inputs, made at its start if it has none yet.
mlir::Value getBatchInput(GraphOp graph, llvm::StringRef name);

} // namespace neb
