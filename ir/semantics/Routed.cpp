// The products of a mixture of experts.
#include "ir/semantics/Kernels.h"

#include <algorithm>

namespace neb::kernels {

/// Calls `visit(row, expert, k, n)` for each multiplication.
template <typename Op, typename Visit>
static void forEachTerm(Op op, Frame frame, int64_t experts, Visit visit) {
  int64_t depth = shapeOf(op.getLhs())[1], width = shapeOf(op).back();
  for (auto [row, choice] : llvm::enumerate(frame[op.getChoices()].integers)) {
    int64_t expert = std::clamp<int64_t>(choice < 0 ? choice + experts : choice, 0, experts - 1);
    for (int64_t k = 0; k < depth; ++k)
      for (int64_t n = 0; n < width; ++n)
        visit(static_cast<int64_t>(row), expert, k, n);
  }
}

void run(RoutedMatmulOp op, Frame frame) {
  const Tensor &lhs = frame[op.getLhs()], &rhs = frame[op.getRhs()];
  int64_t depth = lhs.shape()[1], width = shapeOf(op)[1];
  bool isTransposed = op.getTransposeRhs();
  forEachTerm(op, frame, rhs.shape()[0], [&](int64_t row, int64_t expert, int64_t k, int64_t n) {
    int64_t within = isTransposed ? n * depth + k : k * width + n;
    frame.result().reals[row * width + n] +=
        lhs.reals[row * depth + k] * rhs.reals[expert * depth * width + within];
  });
}

void run(RoutedOuterOp op, Frame frame) {
  const Tensor &lhs = frame[op.getLhs()], &rhs = frame[op.getRhs()];
  int64_t depth = lhs.shape()[1], width = rhs.shape()[1];
  forEachTerm(op, frame, shapeOf(op)[0], [&](int64_t row, int64_t expert, int64_t k, int64_t n) {
    frame.result().reals[(expert * depth + k) * width + n] +=
        lhs.reals[row * depth + k] * rhs.reals[row * width + n];
  });
}

} // namespace neb::kernels
