// Converting tensors' elements between types.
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

} // namespace neb
