#include "ir/semantics/Kernels.h"

#include <cmath>

namespace neb::kernels {
namespace {

/// A reduction's step, and its result over no elements.
struct Monoid {
  BinaryKind step;
  double real;
  int64_t integer;
};

Monoid monoidOf(ReduceKind kind, unsigned width) {
  switch (kind) {
  case ReduceKind::Sum:
    return {BinaryKind::Add, 0, 0};
  case ReduceKind::Prod:
    return {BinaryKind::Mul, 1, 1};
  case ReduceKind::Max:
    return {BinaryKind::Max, -HUGE_VAL, llvm::minIntN(width)};
  case ReduceKind::Min:
    return {BinaryKind::Min, HUGE_VAL, llvm::maxIntN(width)};
  }
  llvm_unreachable("every kind is handled");
}

int64_t strideOf(Index shape, int64_t axis) {
  return mlir::ShapedType::getNumElements(shape.drop_front(axis + 1));
}

} // namespace

void run(ReduceOp op, Frame frame) {
  const Tensor &input = frame[op.getInput()];
  Tensor &result = frame.result();
  Monoid monoid = monoidOf(op.getKind(), result.type.getElementTypeBitWidth());
  llvm::fill(result.reals, monoid.real);
  llvm::fill(result.integers, monoid.integer);
  forEachIndex(input.shape(), [&](Index index, int64_t from) {
    int64_t to = positionOf(index, result.shape());
    combine(monoid.step, result, to, result, to, input, from);
  });
}

void run(ArgmaxOp op, Frame frame) {
  const Tensor &input = frame[op.getInput()];
  int64_t axis = op.getAxis(), stride = strideOf(input.shape(), axis);
  forEachIndex(input.shape(), [&](Index index, int64_t here) {
    int64_t &best = frame.result().integers[positionOf(index, shapeOf(op))];
    int64_t there = here + (best - index[axis]) * stride;
    if (input.isReal() ? input.reals[here] > input.reals[there]
                       : input.integers[here] > input.integers[there])
      best = index[axis];
  });
}

void run(CumsumOp op, Frame frame) {
  Tensor &result = frame.result() = frame[op.getInput()];
  int64_t axis = op.getAxis(), stride = strideOf(result.shape(), axis);
  bool reverse = op.getReverse();
  forEachIndex(result.shape(), [&](Index index, int64_t position) {
    // Counting positions from the end mirrors every axis, this one among them.
    int64_t here = reverse ? result.size() - 1 - position : position;
    if (index[axis] > 0)
      combine(BinaryKind::Add, result, here, result, here, result,
              reverse ? here + stride : here - stride);
  });
}

void run(MatmulOp op, Frame frame) {
  const Tensor &lhs = frame[op.getLhs()], &rhs = frame[op.getRhs()];
  Tensor &result = frame.result();
  bool transposeLhs = op.getTransposeLhs(), transposeRhs = op.getTransposeRhs();
  int64_t rows = result.shape().end()[-2], columns = result.shape().back();
  int64_t depth = lhs.shape().end()[transposeLhs ? -2 : -1];
  int64_t batches = mlir::ShapedType::getNumElements(result.shape().drop_back(2));
  int64_t rhsStride = rhs.shape().size() == 2 ? 0 : depth * columns;
  for (int64_t batch = 0; batch < batches; ++batch) {
    const double *a = lhs.reals.data() + batch * rows * depth;
    const double *b = rhs.reals.data() + batch * rhsStride;
    double *c = result.reals.data() + batch * rows * columns;
    for (int64_t i = 0; i < rows; ++i)
      for (int64_t j = 0; j < columns; ++j)
        for (int64_t k = 0; k < depth; ++k)
          c[i * columns + j] += a[transposeLhs ? k * rows + i : i * depth + k] *
                                b[transposeRhs ? j * depth + k : k * columns + j];
  }
}

} // namespace neb::kernels
