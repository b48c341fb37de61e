// How floating-point tensors are compressed on a link.
#pragma once

#include "support/Error.h"

#include <optional>
#include <string>
#include <string_view>

namespace neb {

/// How each number that crosses is stored.
enum class NumberFormat { Fp32, Fp16, Bf16, Int8 };

/// An optional factorisation, then a number format: `fp16(svd(0.6))` is {0.6, Fp16}.
struct Codec {
  std::optional<double> svdRatio; ///< The share of singular values kept, in (0, 1].
  NumberFormat format = NumberFormat::Fp32;
  bool automatic = false; ///< `auto`: the compiler chooses.

  /// The error gives the cause alone; the caller adds the place.
  static Result<Codec> parse(std::string_view text);
  std::string str() const;

  bool isNone() const { return *this == Codec{}; }
  bool operator==(const Codec &) const = default;
};

} // namespace neb
