// Copying tensors' elements between types and shapes.
#pragma once

#include "support/TensorSpec.h"

#include <cstddef>
#include <span>

namespace neb {

/// Converts `source` into as many elements at the start of `target`. Neither need be aligned.
/// Floats round to nearest, integers wrap, and whatever is not zero becomes a true `Bool`.
/// A float cannot be converted to an integer.
void convertElements(DType from, std::span<const std::byte> source, DType to,
                     std::span<std::byte> target);

/// Copies and converts the corner that two tensors of one rank have in common.
void copyOverlap(const TensorSpec &from, std::span<const std::byte> source, const TensorSpec &to,
                 std::span<std::byte> target);

/// `spec` without its first dimension.
inline TensorSpec rowSpec(const TensorSpec &spec) {
  return {spec.dtype, {spec.shape.begin() + 1, spec.shape.end()}};
}

} // namespace neb
