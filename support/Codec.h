// How floating-point tensors are compressed on a link.
#pragma once

#include "support/Error.h"

#include <array>
#include <optional>
#include <string>
#include <string_view>

namespace neb {

/// How each number that crosses is stored.
enum class NumberFormat { Fp32, Fp16, Bf16, Int8, Int6, Int5, Int4, Int3, Int2 };

int bitsOf(NumberFormat format);
/// Whether it is blocks of integers, each with a scale.
bool isQuantized(NumberFormat format);

/// The step between codes of so many bits, as a share of their block's greatest magnitude, with
/// room for the scale to be rounded down. At 32 bits it is zero, and the values cross as they are.
constexpr float quantizerStep(int bits) {
  return bits < 32 ? 1.07F / (float(1U << (bits - 1)) - 0.5F) : 0;
}

/// What a link that adapts moves between, mildest first. `docs/reference/benchmarks.md` has the
/// runs that show the last to be safe.
constexpr std::array<int, 5> kAdaptiveBits = {32, 8, 6, 5, 4};
/// A model that starts from random weights needs one bit more.
constexpr int kLeastBitsFromScratch = 5;
/// The format of one of those.
NumberFormat formatWithBits(int bits);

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
