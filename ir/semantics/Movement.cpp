#include "ir/semantics/Kernels.h"

namespace neb::kernels {
namespace {

/// Calls `visit(position in part, position in whole)` for each element of a window.
void forEachInWindow(Index part, Index whole, Index starts, Index steps,
                     llvm::function_ref<void(int64_t, int64_t)> visit) {
  Shape outer(whole.size());
  forEachIndex(part, [&](Index index, int64_t position) {
    for (size_t axis = 0; axis < outer.size(); ++axis)
      outer[axis] = starts[axis] + index[axis] * steps[axis];
    visit(position, positionOf(outer, whole));
  });
}

/// Calls `visit(position in the slices, position in input)` for each element that `indices` names.
void forEachIndexed(const Tensor &input, const Tensor &indices, int64_t axis,
                    llvm::function_ref<void(int64_t, int64_t)> visit) {
  int64_t before = mlir::ShapedType::getNumElements(input.shape().take_front(axis));
  int64_t after = mlir::ShapedType::getNumElements(input.shape().drop_front(axis + 1));
  int64_t size = input.shape()[axis], position = 0;
  for (int64_t outer = 0; outer < before; ++outer)
    for (int64_t index : indices.integers) {
      int64_t slice = std::clamp<int64_t>(index < 0 ? index + size : index, 0, size - 1);
      for (int64_t inner = 0; inner < after; ++inner)
        visit(position++, (outer * size + slice) * after + inner);
    }
}

} // namespace

void run(ReshapeOp op, Frame frame) {
  frame.result().reals = frame[op.getInput()].reals;
  frame.result().integers = frame[op.getInput()].integers;
}

void run(TransposeOp op, Frame frame) {
  const Tensor &input = frame[op.getInput()];
  Index permutation = op.getPermutation();
  Shape source(permutation.size());
  forEachIndex(shapeOf(op), [&](Index index, int64_t position) {
    for (auto [axis, from] : llvm::enumerate(permutation))
      source[from] = index[axis];
    frame.result().copyElement(position, input, positionOf(source, input.shape()));
  });
}

void run(BroadcastOp op, Frame frame) {
  const Tensor &input = frame[op.getInput()];
  forEachIndex(shapeOf(op), [&](Index index, int64_t position) {
    frame.result().copyElement(position, input, positionOf(index, input.shape()));
  });
}

void run(SliceOp op, Frame frame) {
  const Tensor &input = frame[op.getInput()];
  forEachInWindow(shapeOf(op), input.shape(), op.getStarts(), op.getSteps(),
                  [&](int64_t to, int64_t from) { frame.result().copyElement(to, input, from); });
}

void run(PadOp op, Frame frame) {
  const Tensor &input = frame[op.getInput()];
  forEachInWindow(input.shape(), shapeOf(op), op.getStarts(), op.getSteps(),
                  [&](int64_t from, int64_t to) { frame.result().copyElement(to, input, from); });
}

void run(ConcatOp op, Frame frame) {
  Shape starts(rankOf(op), 0), steps(rankOf(op), 1);
  for (const Tensor *input : frame.operands) {
    forEachInWindow(input->shape(), shapeOf(op), starts, steps, [&](int64_t from, int64_t to) {
      frame.result().copyElement(to, *input, from);
    });
    starts[op.getAxis()] += input->shape()[op.getAxis()];
  }
}

void run(GatherOp op, Frame frame) {
  const Tensor &input = frame[op.getInput()];
  forEachIndexed(input, frame[op.getIndices()], op.getAxis(),
                 [&](int64_t to, int64_t from) { frame.result().copyElement(to, input, from); });
}

void run(ScatterOp op, Frame frame) {
  Tensor &result = frame.result() = frame[op.getInput()];
  const Tensor &updates = frame[op.getUpdates()];
  // Every kind but `replace` is named after its binary op.
  std::optional<BinaryKind> kind = symbolizeBinaryKind(stringifyEnum(op.getKind()));
  forEachIndexed(result, frame[op.getIndices()], op.getAxis(), [&](int64_t from, int64_t to) {
    if (kind)
      combine(*kind, result, to, result, to, updates, from);
    else
      result.copyElement(to, updates, from);
  });
}

} // namespace neb::kernels
