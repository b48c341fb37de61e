#include "backends/npu/runtime/LossScale.h"

#include "backends/npu/Target.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace neb::npu {
namespace {

/// The largest gradient that goes in is brought to between 2^6 and 2^7. That leaves room to grow
/// 512 times, as a sum over tokens does, and full precision down to a millionth of it.
constexpr int kFirstExponent = 6;
constexpr int kExponentStep = 4;
/// Below this, the largest gradient itself would lose digits.
constexpr int kLastExponent = -14;
/// The scale and its inverse must both be normal floats.
constexpr int kWidestShift = 120;

/// The larger of `largest` and each magnitude, as bits. Those of a NaN are the greatest of all, and
/// a loop over integers vectorizes.
int32_t raiseLargest(int32_t largest, std::span<const float> values) {
  for (float value : values)
    largest = std::max(largest, std::bit_cast<int32_t>(value) & INT32_MAX);
  return largest;
}

void multiply(std::span<const float> source, float factor, std::span<float> target) {
  std::ranges::transform(source, target.begin(), [=](float value) { return value * factor; });
}

/// Hardware that saturates gives the largest number where other hardware gives infinity.
bool overflowed(const ScaledTensors &tensors) {
  int32_t largest = 0;
  for (std::span<float> output : tensors.outputs)
    largest = raiseLargest(largest, output);
  return largest >= std::bit_cast<int32_t>(static_cast<float>(kLargestFp16)) ||
         (tensors.overflows && *tensors.overflows != 0);
}

} // namespace

Status runScaled(const ScaledTensors &tensors,
                 const std::function<Status(bool isRepeat)> &runGraph) {
  int32_t bits = 0;
  for (const ScaledTensors::Input &input : tensors.inputs)
    bits = raiseLargest(bits, input.given);
  auto largest = std::bit_cast<float>(bits);
  bool hasScale = std::isfinite(largest) && largest > 0;

  float scale = 1;
  bool isSpoilt = false;
  for (int exponent = kFirstExponent; exponent >= kLastExponent; exponent -= kExponentStep) {
    if (hasScale)
      scale =
          std::ldexp(1.0F, std::clamp(exponent - std::ilogb(largest), -kWidestShift, kWidestShift));
    for (const ScaledTensors::Input &input : tensors.inputs)
      multiply(input.given, scale, input.scaled);
    NEB_TRY(runGraph(exponent != kFirstExponent));
    isSpoilt = hasScale ? overflowed(tensors) : !std::isfinite(largest);
    if (!hasScale || !isSpoilt)
      break;
  }
  // What saturated would pass for a gradient, where an infinity stops the run.
  if (isSpoilt)
    for (std::span<float> output : tensors.outputs)
      std::ranges::fill(output, hasScale ? INFINITY : largest);
  for (std::span<float> output : tensors.outputs)
    multiply(output, 1 / scale, output);
  return {};
}

} // namespace neb::npu
