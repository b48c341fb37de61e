#include "support/Elements.h"

#include <Eigen/Core>

#include <algorithm>
#include <cassert>
#include <cstring>

namespace neb {
namespace {

struct Flag {
  Flag() = default;
  explicit Flag(int64_t value) : byte(value != 0) {}
  explicit operator int64_t() const { return byte != 0; }
  uint8_t byte = 0;
};

/// Calls `visitor` with an element of `dtype`, and a plain type that holds all its values.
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
    return visitor(Eigen::half(), float());
  case DType::BF16:
    return visitor(Eigen::bfloat16(), float());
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
