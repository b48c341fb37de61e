#include "ir/semantics/Kernels.h"

#include <cmath>

namespace neb::kernels {
namespace {

/// Calls `visit(position of a value, position of its code, position of its scale)`.
void forEachCoded(const Tensor &values, const Tensor &codes,
                  llvm::function_ref<void(int64_t, int64_t, int64_t)> visit) {
  int64_t width = values.shape().back(), size = codes.shape().back();
  int64_t padded = codes.shape().end()[-2] * size;
  for (int64_t i = 0; i < values.size(); ++i) {
    int64_t code = i / width * padded + i % width;
    visit(i, code, code / size);
  }
}

} // namespace

void run(NarrowOp op, Frame frame) {
  auto narrow = llvm::cast<mlir::FloatType>(elementTypeOf(op));
  double largest = llvm::APFloat::getLargest(narrow.getFloatSemantics()).convertToDouble();
  for (auto [result, x] : llvm::zip(frame.result().reals, frame[op.getInput()].reals))
    result = std::clamp(x, -largest, largest);
}

void run(QuantizeOp op, Frame frame) {
  const Tensor &input = frame[op.getInput()];
  Tensor &codes = frame.result(0), &scales = frame.result(1);
  forEachCoded(input, codes, [&](int64_t i, int64_t, int64_t block) {
    float needed = std::abs(input.reals[i]) / 127;
    if (needed > scales.reals[block] || std::isnan(needed))
      scales.reals[block] = needed;
  });
  scales.fitToType();
  forEachCoded(input, codes, [&](int64_t i, int64_t code, int64_t block) {
    float steps = input.reals[i] / scales.reals[block];
    codes.integers[code] = std::isnan(steps) ? 0 : std::clamp(std::nearbyint(steps), -128.F, 127.F);
  });
}

void run(DequantizeOp op, Frame frame) {
  const Tensor &codes = frame[op.getCodes()], &scales = frame[op.getScales()];
  forEachCoded(frame.result(), codes, [&](int64_t i, int64_t code, int64_t block) {
    frame.result().reals[i] = codes.integers[code] * scales.reals[block];
  });
}

} // namespace neb::kernels
