#include "ir/DefineCodecs.h"
#include "ir/semantics/Kernels.h"
#include "support/Packed.h"
#include "support/Random.h"

#include <cmath>
#include <numeric>

namespace neb::kernels {
namespace {

/// Where in its step the element at `index` rounds.
template <typename Op>
float ditherAt(Op op, Frame frame, Index index) {
  if (!op.getKeys())
    return 0.5;
  uint32_t seed = deriveKey(frame[op.getKeys()].integers[index[0]], op.getStream());
  return (std::accumulate(index.begin() + 1, index.end(), seed, deriveKey) >> 8) * 0x1p-24F;
}

/// The `index`th run of the last axis.
llvm::ArrayRef<double> blockOf(const Tensor &tensor, int64_t index) {
  return llvm::ArrayRef(tensor.reals).slice(index * tensor.shape().back(), tensor.shape().back());
}

/// The step between two codes, in proportion to the block's largest magnitude.
float scaleOf(llvm::ArrayRef<double> block, float step) {
  float largest = 0;
  for (double x : block)
    if (std::abs(x) > largest || std::isnan(x))
      largest = std::abs(x);
  float fine = largest * step;
  float rounder = std::min(fine * kScaleRounder, kLargestRounder);
  return (rounder + fine) - rounder;
}

std::vector<float> magnitudesOf(llvm::ArrayRef<double> token) {
  float largest = FLT_MIN;
  for (double x : token)
    if (std::isfinite(x))
      largest = std::max<float>(largest, std::abs(x));
  std::vector<float> magnitudes;
  for (float x : token)
    magnitudes.push_back(std::isfinite(x) ? std::ceil(std::abs(x) / largest * kTopMagnitude)
                                          : kTopMagnitude);
  return magnitudes;
}

} // namespace

void run(NarrowOp op, Frame frame) {
  auto narrow = llvm::cast<mlir::FloatType>(elementTypeOf(op));
  double largest = llvm::APFloat::getLargest(narrow.getFloatSemantics()).convertToDouble();
  for (auto [result, x] : llvm::zip(frame.result().reals, frame[op.getInput()].reals))
    result = std::clamp(x, -largest, largest);
}

void run(RotateOp op, Frame frame) {
  std::vector<double> &x = frame.result().reals;
  x = frame[op.getInput()].reals;
  size_t size = shapeOf(op).back();
  auto flipSigns = [&] {
    for (auto [i, each] : llvm::enumerate(x))
      each *= rotationFlips(i % size) ? -1 : 1;
  };
  if (!op.getInverse())
    flipSigns();
  // The Walsh-Hadamard transform of each block, as log2(size) rounds of (a + b, a - b) / sqrt(2).
  for (size_t half = 1; half < size; half *= 2)
    for (size_t i = 0; i < x.size(); ++i)
      if ((i & half) == 0)
        std::tie(x[i], x[i + half]) =
            std::pair((x[i] + x[i + half]) * M_SQRT1_2, (x[i] - x[i + half]) * M_SQRT1_2);
  if (op.getInverse())
    flipSigns();
}

/// Input and codes are [..., block], and scales [..., 1]. With the dither u in [0, 1),
/// code = floor(x / scale - 1/2 + u), and `dequantize` gives (code + 1 - u) scale.
void run(QuantizeOp op, Frame frame) {
  const Tensor &input = frame[op.getInput()];
  Tensor &codes = frame.result(0), &scales = frame.result(1);
  for (auto [block, scale] : llvm::enumerate(scales.reals))
    scale = scaleOf(blockOf(input, block), frame[op.getStep()].reals[0]);
  forEachIndex(input.shape(), [&](Index index, int64_t i) {
    float x = input.reals[i], scale = scales.reals[i / input.shape().back()];
    float steps = x / scale - 0.5F + ditherAt(op, frame, index);
    codes.integers[i] = std::isfinite(steps) ? std::floor(steps) : 0;
  });
}

void run(DequantizeOp op, Frame frame) {
  const Tensor &codes = frame[op.getCodes()], &scales = frame[op.getScales()];
  forEachIndex(codes.shape(), [&](Index index, int64_t i) {
    float steps = (codes.integers[i] + 1) - ditherAt(op, frame, index);
    frame.result().reals[i] = steps * scales.reals[i / codes.shape().back()];
  });
}

void run(UnpackOp op, Frame frame) {
  std::vector<std::byte> bytes = frame[op.getInput()].toBytes();
  auto unpack = op.getBits() == 4 ? unpackBlock<4> : unpackBlock<8>;
  std::array<float, kBlockValues> block{};
  for (int64_t start = 0; start < sizeOf(op); start += kBlockValues) {
    unpack(&bytes[packedBytes(start, int(op.getBits()))], block.data());
    std::ranges::copy(block, frame.result().reals.begin() + start);
  }
}

/// Input and kept are [..., width], and values [..., count], in the order of their positions.
void run(TopKOp op, Frame frame) {
  const Tensor &input = frame[op.getInput()];
  Tensor &values = frame.result(0), &kept = frame.result(1);
  int64_t width = input.shape().back(), count = values.shape().back();
  for (int64_t token = 0; token < input.size() / width; ++token) {
    std::vector<float> magnitudes = magnitudesOf(blockOf(input, token));
    auto order = llvm::to_vector(llvm::seq(width));
    std::ranges::sort(order, {}, [&](int64_t i) { return std::pair(-magnitudes[i], i); });
    order.resize(count);
    llvm::erase_if(order, [&](int64_t i) { return magnitudes[i] == 0; });
    llvm::sort(order);
    for (auto [slot, i] : llvm::enumerate(order)) {
      values.reals[token * count + slot] = input.reals[token * width + i];
      kept.integers[token * width + i] = 1;
    }
  }
}

void run(SpreadOp op, Frame frame) {
  const Tensor &values = frame[op.getValues()], &kept = frame[op.getKept()];
  int64_t width = kept.shape().back(), count = values.shape().back();
  for (int64_t token = 0; token < kept.size() / width; ++token)
    for (int64_t i = token * width, slot = 0; i < (token + 1) * width; ++i)
      if (kept.integers[i] != 0)
        frame.result().reals[i] = values.reals[token * count + std::min(slot++, count - 1)];
}

} // namespace neb::kernels
