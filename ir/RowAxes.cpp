#include "ir/RowAxes.h"

using namespace mlir;

namespace neb {

std::optional<RowAxis> RowAxis::find(ArrayRef<int64_t> shape, int64_t stride, int64_t rows) {
  if (stride == 0 || rows == 0 || llvm::is_contained(shape, 0))
    return std::nullopt;
  for (int64_t axis : llvm::seq<int64_t>(shape.size()))
    if (int64_t unit = strideOf(shape, axis);
        stride % unit == 0 && shape[axis] % (stride / unit * rows) == 0)
      return RowAxis{axis, stride / unit};
  return std::nullopt;
}

RowAxes::RowAxes(GraphOp graph) : rows(static_cast<int64_t>(graph.getRows())) {
  for (Operation &op : *graph.getBody()) {
    if (op.getNumResults() == 0 || rows <= 1)
      continue;
    int64_t stride = isa<InputOp>(op) ? (*this)[op.getResult(0)] : 0;
    for (OpOperand &operand : op.getOpOperands())
      if (int64_t known = strides.lookup(operand.get()); known && !stride)
        stride = follow(operand, known);
    if (stride)
      strides[op.getResult(0)] = stride;
  }
}

int64_t RowAxes::operator[](Value value) const {
  if (int64_t stride = strides.lookup(value))
    return stride;
  bool leads = rankOf(value) > 0 && rows > 0 && (rows == 1 || shapeOf(value).front() == rows);
  return leads ? sizeOf(value) / rows : 0;
}

/// The stride that the result has through this operand, or zero.
int64_t RowAxes::follow(OpOperand &operand, int64_t stride) const {
  Operation *op = operand.getOwner();
  if (isa<ReshapeOp>(op))
    return stride;
  ArrayRef<int64_t> from = shapeOf(operand.get()), to = shapeOf(op->getResult(0));
  std::optional<RowAxis> axis = RowAxis::find(from, stride, rows);
  if (!axis)
    return 0;
  int64_t index = axis->index, growth = std::ssize(to) - std::ssize(from);
  bool isFirst = operand.getOperandNumber() == 0;
  if (auto transpose = dyn_cast<TransposeOp>(op)) {
    index = llvm::find(transpose.getPermutation(), index) - transpose.getPermutation().begin();
  } else if (auto gather = dyn_cast<GatherOp>(op)) {
    if (isFirst && index == gather.getAxis())
      return 0;
    index += !isFirst ? gather.getAxis() : (index > gather.getAxis() ? growth : 0);
  } else if (auto product = dyn_cast<MatmulOp>(op); product && index + 2 >= std::ssize(from)) {
    // Of a matrix's two axes, one is summed over.
    bool isLast = index + 1 == std::ssize(from);
    if (isLast != (isFirst ? product.getTransposeLhs() : !product.getTransposeRhs()))
      return 0;
    index = std::ssize(to) - (isFirst ? 2 : 1);
  } else if (growth > 0) {
    return 0;
  }
  bool isKept = index < std::ssize(to) && to[index] == from[axis->index];
  return isKept ? RowAxis{index, axis->step}.strideIn(to) : 0;
}

KeyedRows::KeyedRows(ArrayRef<int64_t> original, std::optional<RowAxis> axis, int64_t rows)
    : original(original), split(original) {
  int64_t position = axis ? axis->index : 0;
  if (!axis) {
    split.insert(split.begin(), 1);
  } else {
    // The axis is `[outer, rows, step]`.
    int64_t outer = std::exchange(split[position], rows) / rows / axis->step;
    if (axis->step > 1)
      split.insert(split.begin() + position + 1, axis->step);
    if (outer > 1)
      split.insert(split.begin() + position++, outer);
  }
  order = llvm::to_vector<4>(llvm::seq<int64_t>(split.size()));
  std::rotate(order.begin(), order.begin() + position, order.begin() + position + 1);
}

Shape KeyedRows::shape() const {
  return llvm::map_to_vector<4>(order, [&](int64_t axis) { return split[axis]; });
}

Value KeyedRows::arrange(Builder &b, Value tensor) const {
  return b.transpose(b.reshape(tensor, split), order);
}

Value KeyedRows::restore(Builder &b, Value arranged) const {
  Shape inverse = inversePermutation(order);
  return b.reshape(b.transpose(b.reshape(arranged, shape()), inverse), original);
}

Value KeyedRows::selectKeys(Builder &b, Value keys) const {
  return b.sliceAxis(keys, 0, 0, split[order.front()]);
}

} // namespace neb
