// How floating-point tensors are compressed on a link.
#pragma once

#include "support/Error.h"

#include <optional>
#include <string>
#include <string_view>

namespace neb {

/// How each number that crosses is stored.
enum class NumberFormat { Fp32, Fp16, Bf16, Int8, Int6, Int5, Int4, Int3, Int2 };

int bitsOf(NumberFormat format);
/// Whether it is blocks of integers, each with a scale.
bool isQuantized(NumberFormat format);

/// How a tensor is reduced to fewer numbers.
enum class Reduction { None, Svd, TopK };

/// An optional reduction, then a number format: `fp16(svd(0.6))` is {Svd, 0.6, Fp16}.
struct Codec {
  Reduction reduction = Reduction::None;
  double share = 1; ///< Of the singular values or of a token's values, in (0, 1].
  NumberFormat format = NumberFormat::Fp32;
  bool automatic = false; ///< `auto`: the compiler chooses.

  /// The error gives the cause alone; the caller adds the place.
  static Result<Codec> parse(std::string_view text);
  std::string str() const;

  bool isNone() const { return *this == Codec{}; }
  bool operator==(const Codec &) const = default;
};

} // namespace neb
