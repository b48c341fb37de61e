// One kernel for each tensor op. A kernel fills results that start as zeros, and `evaluate` then
// fits them to their element types.
#pragma once

#include "ir/Ops.h"
#include "ir/semantics/Evaluate.h"

namespace neb::kernels {

/// The values of one op's operands and results.
struct Frame {
  const Tensor &operator[](mlir::Value operand) const;
  Tensor &result(unsigned index = 0) const { return results[index]; }

  mlir::Operation *op;
  llvm::ArrayRef<const Tensor *> operands;
  Tensors &results;
};

using Index = llvm::ArrayRef<int64_t>;

/// Calls `visit(index, position)` for each element of `shape`, in row-major order.
void forEachIndex(Index shape, llvm::function_ref<void(Index, int64_t)> visit);
/// The row-major position of `index`. An axis of size one ignores its index, as in a broadcast.
int64_t positionOf(Index index, Index shape);

/// Sets `target[index]` to `kind(lhs[lhsIndex], rhs[rhsIndex])`.
void combine(BinaryKind kind, Tensor &target, int64_t index, const Tensor &lhs, int64_t lhsIndex,
             const Tensor &rhs, int64_t rhsIndex);

// Elementwise.cpp
void run(ConstantOp op, Frame frame);
void run(IotaOp op, Frame frame);
void run(UnaryOp op, Frame frame);
void run(BinaryOp op, Frame frame);
void run(CompareOp op, Frame frame);
void run(SelectOp op, Frame frame);
void run(ConvertOp op, Frame frame);

// Movement.cpp
void run(ReshapeOp op, Frame frame);
void run(TransposeOp op, Frame frame);
void run(BroadcastOp op, Frame frame);
void run(SliceOp op, Frame frame);
void run(PadOp op, Frame frame);
void run(ConcatOp op, Frame frame);
void run(GatherOp op, Frame frame);
void run(ScatterOp op, Frame frame);

// Reductions.cpp
void run(ReduceOp op, Frame frame);
void run(ArgmaxOp op, Frame frame);
void run(CumsumOp op, Frame frame);
void run(MatmulOp op, Frame frame);

// Composites.cpp
void run(GeluOp op, Frame frame);
void run(SiluOp op, Frame frame);
void run(SoftmaxOp op, Frame frame);
void run(LayerNormOp op, Frame frame);
void run(RmsNormOp op, Frame frame);
void run(CrossEntropyOp op, Frame frame);
void run(DropoutOp op, Frame frame);
void run(RotaryOp op, Frame frame);
void run(AttentionOp op, Frame frame);
void run(AttentionGradOp op, Frame frame);

// Routed.cpp and Recurrences.cpp
void run(RoutedMatmulOp op, Frame frame);
void run(RoutedOuterOp op, Frame frame);
void run(MatrixScanOp op, Frame frame);
void run(GatedDeltaOp op, Frame frame);
void run(GatedDeltaGradOp op, Frame frame);

// Codecs.cpp and Svd.cpp
void run(NarrowOp op, Frame frame);
void run(RotateOp op, Frame frame);
void run(QuantizeOp op, Frame frame);
void run(DequantizeOp op, Frame frame);
void run(UnpackOp op, Frame frame);
void run(TopKOp op, Frame frame);
void run(SpreadOp op, Frame frame);
Status run(SvdOp op, Frame frame);

} // namespace neb::kernels
