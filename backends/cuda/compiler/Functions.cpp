#include "backends/cuda/compiler/Functions.h"

#include <cmath>
#include <numbers>

namespace neb::cuda {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

static Reg absolute(const Reg &x) { return apply(UnaryKind::Abs, x); }
static Reg isWhole(const Reg &x) { return apply(UnaryKind::Floor, x) == x; }
static Reg hasSignBit(const Reg &x) { return x.bitsAs(x.code().i32) < 0; }
static Reg negatedIf(const Reg &condition, const Reg &x) {
  return select(condition, apply(UnaryKind::Neg, x), x);
}

/// The sum of `coefficient(n) x^n` for `n` up to `degree`.
static Reg series(const Reg &x, int degree, llvm::function_ref<double(int)> coefficient) {
  Reg sum = coefficient(degree);
  for (int n = degree - 1; n >= 0; --n)
    sum = sum * x + coefficient(n);
  return sum;
}

/// The part of a whole turn that an angle of at least 1/2 leaves over, in units of 2^-64. The
/// angle is an integer times a power of two, so the bits of 1/(2 pi) above some place give whole
/// turns alone, and the 96 below it are enough (Payne and Hanek).
static Reg turnsOf(const Reg &angle) {
  constexpr uint32_t kInverseOfTurn[] = {0,          0x28be60db, 0x9391054a, 0x7f09d5f4,
                                         0x7d4d3770, 0x36d8a566, 0x4f10e410, 0x7f9458ea};
  constexpr int kWindows = 5, kExponentOfUnits = 150;
  Code &code = angle.code();
  Reg bits = angle.bitsAs(code.i32).to(code.i64);
  Reg integer = (bits & 0x7fffff) | 0x800000, skipped = (bits >> 23) - (kExponentOfUnits - 32);
  Regs words;
  for (int word = 0; word < 3; ++word) {
    Reg pair = code.constant(code.i64, 0);
    for (int first = 0; first < kWindows; ++first)
      pair = select((skipped >> 5) == first,
                    uint64_t{kInverseOfTurn[first + word]} << 32 | kInverseOfTurn[first + word + 1],
                    pair);
    words.push_back(pair << (skipped & 31) >> 32);
  }
  return (integer * words[0] << 32) + integer * words[1] + (integer * words[2] >> 32);
}

static Reg sine(const Reg &x, bool isCosine) {
  Code &code = x.code();
  Reg angle = absolute(x), isSmall = angle < 0.5, turns = turnsOf(angle);
  Reg quadrant = (turns + (int64_t{1} << 61)) >> 62;
  Reg rest = (turns - (quadrant << 62)).to(code.f64) * std::ldexp(std::numbers::pi, -63);
  rest = select(isSmall, angle.to(code.f64), rest);
  quadrant = select(isSmall, 0, quadrant) + isCosine;

  Reg square = 0.0 - rest * rest;
  Reg odd = rest * series(square, 5, [](int n) { return 1 / std::tgamma(2 * n + 2); });
  Reg even = series(square, 6, [](int n) { return 1 / std::tgamma(2 * n + 1); });
  Reg value = negatedIf((quadrant & 2) != 0, select((quadrant & 1) != 0, even, odd).to(code.f32));
  return select(angle < kInfinity, isCosine ? value : negatedIf(hasSignBit(x), value), kNan);
}

/// Of a positive f64 that is neither subnormal nor infinite.
static Reg logarithm(const Reg &x) {
  Code &code = x.code();
  // x = 2^exponent m, with m between the roots of 1/2 and 2.
  const auto rootOfHalf = std::bit_cast<int64_t>(std::numbers::sqrt2 / 2);
  Reg bits = x.bitsAs(code.i64);
  Reg exponent = code.arithmetic("shrsi", bits - rootOfHalf, 52);
  Reg m = (bits - (exponent << 52)).bitsAs(code.f64), s = (m - 1.0) / (m + 1.0);
  return exponent.to(code.f64) * std::numbers::ln2 +
         s * series(s * s, 8, [](int n) { return 2.0 / (2 * n + 1); });
}

/// Of an f64, for a result that will be rounded to f32.
static Reg exponential(const Reg &x) {
  Code &code = x.code();
  Reg bounded = select(x > -200.0, min(x, 200.0), -200.0);
  Reg exponent = apply(UnaryKind::Round, bounded * std::numbers::log2e);
  return series(bounded - exponent * std::numbers::ln2, 10,
                [](int n) { return 1 / std::tgamma(n + 1); }) *
         ((exponent.to(code.i64) + 1023) << 52).bitsAs(code.f64);
}

/// With the special cases of C's `pow`.
static Reg power(const Reg &x, const Reg &y) {
  Code &code = x.code();
  Reg size = absolute(x).to(code.f64);
  Reg log = select(size == 0.0, -kInfinity, select(size == kInfinity, size, logarithm(size)));
  Reg result = exponential(select(size == 1.0, 0.0, log * y.to(code.f64))).to(code.f32);
  result = negatedIf(hasSignBit(x) & isWhole(y) & (isWhole(y * 0.5) == false), result);
  Reg hasNoRoot = (x < 0.0) & (x > -kInfinity) & (isWhole(y) == false);
  result = select(hasNoRoot | (x != x) | (y != y), kNan, result); // NOLINT(*-redundant-expression)
  return select((x == 1.0) | (y == 0.0), 1.0, result);
}

/// C's `fmod`, by long division with digits of 24 bits, in which every step is exact. LLVM's
/// remainder for this target takes one step, and is wrong once the quotient has more digits.
static Reg remainder(const Reg &x, const Reg &y) {
  constexpr int kDigits = 12, kDigitBits = 24;
  Code &code = x.code();
  Regs state = {absolute(x).to(code.f64),
                absolute(y).to(code.f64) * std::ldexp(1, (kDigits - 1) * kDigitBits)};
  state = code.loop(0, kDigits, 1, state, [&](const Reg &, const Regs &now) {
    return Regs{now[0] - apply(UnaryKind::Floor, now[0] / now[1]) * now[1],
                now[1] * std::ldexp(1, -kDigitBits)};
  });
  return select(absolute(x) < absolute(y), x, negatedIf(hasSignBit(x), state[0].to(code.f32)));
}

Reg mapOnGpu(Code &code, fusion::Function function, const Regs &operands, mlir::Type from,
             mlir::Type to) {
  using fusion::Function;
  if (function == Function(UnaryKind::Sin) || function == Function(UnaryKind::Cos))
    return sine(operands[0], function == Function(UnaryKind::Cos));
  if (function == Function(BinaryKind::Pow))
    return power(operands[0], operands[1]);
  if (function == Function(BinaryKind::Rem) && to.isFloat())
    return remainder(operands[0], operands[1]);
  // LLVM 22 compiles "shift, or zero if the count is 64 or more" to one instruction of PTX that
  // sees only the count's low half. The mask hides that pattern from it.
  if ((function == Function(BinaryKind::Shl) || function == Function(BinaryKind::Shr)) &&
      to == code.i64)
    return select((operands[1] >> 6) == 0, apply(function, operands[0], operands[1] & 63), 0);
  return code.map(function, operands, from, to);
}

} // namespace neb::cuda
