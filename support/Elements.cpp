#include "support/Elements.h"

#include <algorithm>
#include <cassert>
#include <cmath>
#include <cstring>

namespace neb {
namespace {

/// An IEEE-style float of 16 bits, `Mantissa` of them after the point.
template <int Mantissa>
class ShortFloat {
public:
  ShortFloat() = default;
  explicit ShortFloat(double value)
      : bits((std::signbit(value) ? kSign : 0) | encode(std::abs(value))) {}

  explicit operator double() const {
    int field = (bits & kInfinity) >> Mantissa, fraction = bits & (kOne - 1);
    double size =
        std::ldexp(field == 0 ? fraction : fraction + kOne, std::max(field, 1) - kBias - Mantissa);
    if ((bits & kInfinity) == kInfinity)
      size = fraction == 0 ? INFINITY : NAN;
    return bits & kSign ? -size : size;
  }

private:
  static constexpr int kSign = 0x8000;
  static constexpr int kOne = 1 << Mantissa;
  static constexpr int kInfinity = kSign - kOne;
  static constexpr int kBias = (1 << (14 - Mantissa)) - 1;

  static int encode(double size) {
    if (!std::isfinite(size))
      return std::isnan(size) ? kInfinity | kOne / 2 : kInfinity;
    int exponent = std::max(std::ilogb(size), 1 - kBias);
    // A significand that rounds up to two carries into the exponent's field.
    int significand = int(std::nearbyint(std::ldexp(size, Mantissa - exponent)));
    return std::min(((exponent + kBias - 1) << Mantissa) + significand, kInfinity);
  }

  uint16_t bits = 0;
};

/// What `ShortFloat<7>` does, fast enough for all of a model's weights at each start.
void roundToBfloat(const std::byte *source, std::byte *target, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    uint32_t bits = 0;
    std::memcpy(&bits, source + i * sizeof bits, sizeof bits);
    bool isNan = (bits & 0x7fffffff) > 0x7f800000;
    bits = isNan ? (bits & 0x80000000) | 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1);
    auto half = uint16_t(bits >> 16);
    std::memcpy(target + i * sizeof half, &half, sizeof half);
  }
}

struct Flag {
  Flag() = default;
  explicit Flag(int64_t value) : byte(value != 0) {}
  explicit operator int64_t() const { return byte != 0; }
  uint8_t byte = 0;
};

/// Calls `visitor` with an element of `dtype`, and the widest type of its family.
template <typename Visitor>
void withType(DType dtype, Visitor visitor) {
  switch (dtype) {
  case DType::Bool:
    return visitor(Flag(), int64_t());
  case DType::U8: // NOLINT(bugprone-branch-clone): the branches differ in type.
    return visitor(uint8_t(), int64_t());
  case DType::I8:
    return visitor(int8_t(), int64_t());
  case DType::I16:
    return visitor(int16_t(), int64_t());
  case DType::I32:
    return visitor(int32_t(), int64_t());
  case DType::I64:
    return visitor(int64_t(), int64_t());
  case DType::F16:
    return visitor(ShortFloat<10>(), double());
  case DType::BF16:
    return visitor(ShortFloat<7>(), double());
  case DType::F32: // NOLINT(bugprone-branch-clone)
    return visitor(float(), double());
  case DType::F64:
    return visitor(double(), double());
  }
}

void copyFromAxis(const TensorSpec &from, std::span<const std::byte> source, const TensorSpec &to,
                  std::span<std::byte> target, size_t axis) {
  if (axis == from.shape.size())
    return convertElements(from.dtype, source, to.dtype, target);
  size_t common = std::min(from.shape[axis], to.shape[axis]);
  if (common == 0)
    return;
  size_t sourceStride = source.size() / from.shape[axis];
  size_t targetStride = target.size() / to.shape[axis];
  if (axis + 1 == from.shape.size())
    return convertElements(from.dtype, source.first(common * sourceStride), to.dtype, target);
  for (size_t i = 0; i < common; ++i)
    copyFromAxis(from, source.subspan(i * sourceStride, sourceStride), to,
                 target.subspan(i * targetStride, targetStride), axis + 1);
}

} // namespace

void convertElements(DType from, std::span<const std::byte> source, DType to,
                     std::span<std::byte> target) {
  size_t count = source.size() / byteWidth(from);
  assert((isFloat(to) || !isFloat(from)) && count * byteWidth(to) <= target.size());
  if (from == to && to != DType::Bool) {
    std::ranges::copy(source, target.begin());
    return;
  }
  if (from == DType::F32 && to == DType::BF16)
    return roundToBfloat(source.data(), target.data(), count);
  withType(from, [&]<typename From, typename WideFrom>(From element, WideFrom) {
    withType(to, [&]<typename To, typename WideTo>(To, WideTo) {
      for (size_t i = 0; i < count; ++i) {
        std::memcpy(&element, &source[i * sizeof(From)], sizeof(From));
        To converted = To(WideTo(WideFrom(element)));
        std::memcpy(&target[i * sizeof(To)], &converted, sizeof(To));
      }
    });
  });
}

void copyOverlap(const TensorSpec &from, std::span<const std::byte> source, const TensorSpec &to,
                 std::span<std::byte> target) {
  assert(from.shape.size() == to.shape.size());
  copyFromAxis(from, source, to, target, 0);
}

} // namespace neb
