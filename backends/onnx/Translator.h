// The ONNX nodes of each op.
#pragma once

#include "backends/onnx/Graph.h"
#include "ir/Ops.h"

namespace neb::onnx_export {

/// Whether `op` is a composite that ONNX has too. The others must be decomposed first.
bool isTranslatedWhole(mlir::Operation *op);

/// Where the dialect defines what ONNX leaves open (a NaN in `max`, a division by zero, an index
/// out of range), the nodes spell the dialect's answer out.
class Translator {
public:
  explicit Translator(Graph &graph) : graph(graph) {}

  void bind(mlir::Value value, const Tensor &tensor) { tensors[value] = tensor; }
  /// Returns false for an op that has no translation.
  bool translate(mlir::Operation *op);
  /// The value in its own type and shape.
  Tensor whole(mlir::Value value);

private:
  using Sizes = llvm::ArrayRef<int64_t>;

  // Arithmetic.cpp
  Tensor emit(UnaryOp op);
  Tensor emit(BinaryOp op);
  Tensor emit(CompareOp op);
  Tensor emit(SelectOp op);
  Tensor emit(ConvertOp op);
  Tensor emit(ReduceOp op);
  Tensor emit(CumsumOp op);
  Tensor emit(MatmulOp op);
  Tensor emit(SoftmaxOp op);
  Tensor emit(LayerNormOp op);
  Tensor divideIntegers(const Tensor &x, const Tensor &y, bool givesRemainder);
  Tensor shift(const Tensor &x, const Tensor &y, unsigned width, std::string_view direction);
  Tensor reduce(llvm::StringRef op, const Tensor &input, Sizes axes);
  /// Reduces an axis that is not empty by the elementwise `op` alone.
  Tensor foldHalves(llvm::StringRef op, Tensor input, int64_t axis);

  // Translator.cpp
  Tensor emit(ConstantOp op);
  Tensor emit(IotaOp op);
  Tensor emit(ReshapeOp op);
  Tensor emit(TransposeOp op);
  Tensor emit(BroadcastOp op);
  Tensor emit(SliceOp op);
  Tensor emit(PadOp op);
  Tensor emit(ConcatOp op);
  Tensor emit(GatherOp op);
  Tensor emit(ScatterOp op);
  Tensor boundedIndices(mlir::Value indices, int64_t size);

  /// The value in a type that every op takes: ONNX does little with narrow ones.
  Tensor operand(mlir::Value value);
  Tensor wholeOperand(mlir::Value value) { return expand(operand(value), shapeOf(value)); }

  /// Elementwise nodes, which broadcast. The first gives its operands' type, the second booleans.
  Tensor apply(llvm::StringRef op, llvm::ArrayRef<Tensor> operands,
               llvm::ArrayRef<NodeAttribute> attributes = {});
  Tensor test(llvm::StringRef op, const Tensor &lhs, const Tensor &rhs);
  Tensor where(const Tensor &condition, const Tensor &onTrue, const Tensor &onFalse) {
    return apply("Where", {condition, onTrue, onFalse});
  }
  Tensor equals(const Tensor &x, double value) { return test("Equal", x, number(x, value)); }
  /// Zeros, but for the NaNs of `x`. ONNX does not say that a maximum passes one on, and a sum
  /// does.
  Tensor onlyNaN(const Tensor &x) { return where(test("Equal", x, x), number(x, 0), x); }

  /// A scalar with the element type of `like`.
  Tensor number(const Tensor &like, double value);
  Tensor integer(mlir::Type element, int64_t value);
  Tensor list(Sizes values);

  Tensor expand(const Tensor &input, Sizes shape);
  Tensor reshape(const Tensor &input, Sizes shape);
  Tensor transpose(const Tensor &input, Sizes permutation);
  Tensor pad(const Tensor &input, Sizes starts, Sizes shape);

  Graph &graph;
  mlir::MLIRContext *context = nullptr;
  /// A tensor here may be smaller than its value: a broadcast waits for a node that needs it done.
  llvm::DenseMap<mlir::Value, Tensor> tensors;
};

} // namespace neb::onnx_export
