#include "test/cuda/double/Arithmetic.h"

#include <algorithm>
#include <cmath>

namespace neb::fake {
namespace {

float asFloat(uint64_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits)); }

double realOf(uint64_t bits, Type type) {
  if (type.bits == 16)
    return std::bit_cast<_Float16>(static_cast<uint16_t>(bits));
  return type.bits == 32 ? asFloat(bits) : std::bit_cast<double>(bits);
}

/// Arithmetic in f32 gives one NaN, whatever its operands' payloads.
uint64_t bitsOf(double value, Type type) {
  if (type.bits == 64)
    return std::bit_cast<uint64_t>(value);
  if (std::isnan(value))
    return (uint64_t{1} << (type.bits - 1)) - 1;
  if (type.bits == 16)
    return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
  return std::bit_cast<uint32_t>(static_cast<float>(value));
}

[[noreturn]] void refuse(const Instruction &instruction) {
  throw Fault("a form that the test double lacks: " + instruction.text);
}

/// Sums, products, quotients and roots of f32 round the same through f64.
[[gnu::always_inline]] inline uint64_t computeReal(const Instruction &i, Opcode opcode, Type type,
                                                   uint64_t x, uint64_t y, uint64_t z) {
  double a = realOf(x, type), b = realOf(y, type);
  auto rounded = [&](double value) {
    // Without a stated rounding, the assembler may fuse or approximate.
    if (!i.has(Modifier::Rn))
      refuse(i);
    return bitsOf(value, type);
  };
  uint64_t sign = uint64_t{1} << (type.bits - 1);
  switch (opcode) {
  case Opcode::Add:
    return rounded(a + b);
  case Opcode::Sub:
    return rounded(a - b);
  case Opcode::Mul:
    return rounded(a * b);
  case Opcode::Div:
    return rounded(a / b);
  case Opcode::Rcp:
    return rounded(1 / a);
  case Opcode::Sqrt:
    return rounded(std::sqrt(a));
  case Opcode::Fma:
    return rounded(type.bits == 32 ? std::fma(asFloat(x), asFloat(y), asFloat(z))
                                   : std::fma(a, b, realOf(z, type)));
  case Opcode::Neg:
    return x ^ sign;
  case Opcode::Abs:
    return x & ~sign;
  case Opcode::Copysign:
    return (x & sign) | (y & ~sign);
  case Opcode::Max:
  case Opcode::Min:
    if (i.has(Modifier::Nan) && std::isunordered(a, b))
      return bitsOf(NAN, type);
    return bitsOf(opcode == Opcode::Max ? std::fmax(a, b) : std::fmin(a, b), type);
  case Opcode::Ex2: {
    // The hardware may be two units off, so this is never quite right either, but for 2^0.
    double power = a == 0 ? 1 : std::exp2(a) * (x & 1 ? 1 + 0x1p-23 : 1 - 0x1p-23);
    return bitsOf(i.has(Modifier::Ftz) && power < 0x1p-126 ? 0 : power, type);
  }
  default:
    refuse(i);
  }
}

uint64_t multiply(const Instruction &i, uint64_t a, uint64_t b) {
  Type type = i.types[0];
  if (!i.has(Modifier::Hi))
    return a * b;
  __uint128_t product = type.kind == 's'
                            ? static_cast<__uint128_t>(__int128_t{int64_t(a)} * int64_t(b))
                            : __uint128_t{a} * b;
  return static_cast<uint64_t>(product >> type.bits);
}

uint64_t permuteBytes(uint64_t bytes, uint64_t selectors) {
  uint64_t result = 0;
  for (int index = 0; index < 4; ++index, selectors >>= 4) {
    auto byte = static_cast<int8_t>(bytes >> 8 * (selectors & 7));
    result |= uint64_t{static_cast<uint8_t>(selectors & 8 ? byte >> 7 : byte)} << 8 * index;
  }
  return result;
}

[[gnu::always_inline]] inline uint64_t computeInteger(const Instruction &i, Opcode opcode,
                                                      Type type, uint64_t x, uint64_t y, uint64_t z,
                                                      uint64_t w) {
  bool isSigned = type.kind == 's';
  uint64_t a = extend(x, type), b = extend(y, type);
  auto count = static_cast<uint32_t>(y);
  auto isLess = [&] { return isSigned ? int64_t(a) < int64_t(b) : a < b; };
  switch (opcode) {
  case Opcode::Add:
    return a + b;
  case Opcode::Sub:
    return a - b;
  case Opcode::Mul:
    return multiply(i, a, b);
  case Opcode::Mad:
    return multiply(i, a, b) + z;
  case Opcode::Div:
  case Opcode::Rem: {
    if (b == 0 || (isSigned && int64_t(a) == INT64_MIN && int64_t(b) == -1))
      throw Fault("a quotient that PTX leaves undefined");
    uint64_t quotient = isSigned ? static_cast<uint64_t>(int64_t(a) / int64_t(b)) : a / b;
    return opcode == Opcode::Div ? quotient : a - quotient * b;
  }
  case Opcode::Neg:
    return -a;
  case Opcode::Abs:
    return int64_t(a) < 0 ? -a : a;
  case Opcode::Max:
    return isLess() ? b : a;
  case Opcode::Min:
    return isLess() ? a : b;
  case Opcode::And:
    return a & b;
  case Opcode::Or:
    return a | b;
  case Opcode::Xor:
    return a ^ b;
  case Opcode::Not:
    return ~a;
  case Opcode::Shl:
    return count < 64 ? a << count : 0;
  case Opcode::Shr:
    if (isSigned)
      return int64_t(a) >> std::min(count, 63U);
    return count < 64 ? a >> count : 0;
  case Opcode::Shf: {
    uint32_t by = i.has(Modifier::Wrap) ? z & 31 : std::min(static_cast<uint32_t>(z), 32U);
    return i.has(Modifier::Left) ? (b << 32 | a) << by >> 32 : (b << 32 | a) >> by;
  }
  case Opcode::Bfe:
    return extend(a >> (y & 0xff), {type.kind, static_cast<uint8_t>(z)});
  case Opcode::Bfi: {
    uint64_t field = extend(~uint64_t{0}, {'u', static_cast<uint8_t>(w)}) << (z & 0xff);
    return (b & ~field) | (a << (z & 0xff) & field);
  }
  case Opcode::Prmt:
    return permuteBytes(b << 32 | a, z);
  default:
    refuse(i);
  }
}

uint64_t convert(const Instruction &i, uint64_t x) {
  Type to = i.types[0], from = i.types[1];
  if (from.kind != 'f') {
    x = extend(x, from);
    if (to.kind != 'f')
      return extend(x, to);
    // A long double holds every integer, so there is one rounding.
    long double exact = from.kind == 's' ? static_cast<long double>(int64_t(x)) : x;
    return bitsOf(to.bits == 32 ? static_cast<float>(exact) : static_cast<double>(exact), to);
  }
  double value = realOf(x, from);
  value = i.has(Modifier::Rni)   ? std::nearbyint(value)
          : i.has(Modifier::Rzi) ? std::trunc(value)
          : i.has(Modifier::Rmi) ? std::floor(value)
          : i.has(Modifier::Rpi) ? std::ceil(value)
                                 : value;
  if (to.kind == 'f')
    return bitsOf(value, to);
  if (std::isnan(value))
    return from.bits == 64 || to.bits == 64 ? uint64_t{1} << (to.bits - 1) : 0;
  long double end = std::ldexp(1.0L, to.bits - (to.kind == 's'));
  long double whole = std::clamp<long double>(value, to.kind == 's' ? -end : 0, end - 1);
  return static_cast<uint64_t>(static_cast<__int128_t>(whole));
}

Order compare(uint64_t x, uint64_t y, Type type) {
  auto order = [](auto a, auto b) {
    return a < b ? kLess : a > b ? kGreater : a == b ? kEqual : kUnordered;
  };
  if (type.kind == 'f')
    return order(realOf(x, type), realOf(y, type));
  x = extend(x, type);
  y = extend(y, type);
  return type.kind == 's' ? order(int64_t(x), int64_t(y)) : order(x, y);
}

/// A `mov` that joins a vector of registers into one, or parts one into a vector.
void move(const Instruction &i, Lanes *registers, int lane) {
  int sources = static_cast<int>(i.operands.size()) - i.results;
  Type source = {'u', i.types[0].bits / sources};
  uint64_t bits = 0;
  for (int index = 0; index < sources; ++index)
    bits |= extend(registers[i.operands[i.results + index]][lane], source) << index * source.bits;
  for (int index = 0; index < i.results; ++index)
    registers[i.operands[index]][lane] = bits >> index * (i.types[0].bits / i.results);
}

/// `mma.m16n8k8` on TF32. The places of the fragments are those of the ISA's section on them.
void multiplyMatrices(const Instruction &i, Lanes *registers) {
  float a[16][8], b[8][8], c[16][8];
  auto operand = [&](int index, int lane) { return registers[i.operands[index]][lane]; };
  auto tf32 = [](uint64_t bits) { return asFloat(bits & ~uint64_t{0x1fff}); };
  for (int lane = 0; lane < kLanes; ++lane)
    for (int group = lane >> 2, member = lane % 4, index = 0; index < 4; ++index) {
      a[group + 8 * (index % 2)][member + 4 * (index / 2)] = tf32(operand(4 + index, lane));
      b[member + 4 * (index % 2)][group] = tf32(operand(8 + index % 2, lane));
      c[group + 8 * (index / 2)][2 * member + index % 2] = asFloat(operand(10 + index, lane));
    }
  for (int lane = 0; lane < kLanes; ++lane)
    for (int index = 0; index < 4; ++index) {
      int row = (lane >> 2) + 8 * (index / 2), column = 2 * (lane % 4) + index % 2;
      double sum = c[row][column];
      for (int k = 0; k < 8; ++k)
        sum += double{a[row][k]} * b[k][column];
      // Tensor cores round toward zero.
      auto bits = std::bit_cast<uint64_t>(sum) & ~((uint64_t{1} << 29) - 1);
      registers[i.operands[index]][lane] = bitsOf(std::bit_cast<double>(bits), i.types[0]);
    }
}

} // namespace

float roundToTf32(float value) {
  return std::isnan(value) ? value : asFloat((std::bit_cast<uint32_t>(value) + 0x1000) & ~0x1fffU);
}

void compute(const Instruction &i, Lanes *registers, uint32_t mask) {
  auto source = [&](size_t index) -> const Lanes & {
    return registers[i.operands[std::min(index, i.operands.size() - 1)]];
  };
  const Lanes &x = source(1), &y = source(2), &z = source(3), &w = source(4);
  auto forAll = [&](auto function) {
    Lanes &result = registers[i.operands[0]];
    forEachLane(mask, [&](int lane) { result[lane] = function(lane); });
  };
  Type type = i.types[0];
  auto arithmetic = [&](auto opcode) {
    if (type.kind == 'f')
      forAll([&](int lane) { return computeReal(i, opcode, type, x[lane], y[lane], z[lane]); });
    else
      forAll([&](int lane) {
        return computeInteger(i, opcode, type, x[lane], y[lane], z[lane], w[lane]);
      });
  };
  // The commonest get loops of their own.
  if (i.opcode == Opcode::Add)
    arithmetic(std::integral_constant<Opcode, Opcode::Add>());
  else if (i.opcode == Opcode::Mul)
    arithmetic(std::integral_constant<Opcode, Opcode::Mul>());
  else if (i.opcode == Opcode::And)
    arithmetic(std::integral_constant<Opcode, Opcode::And>());
  else if (i.opcode == Opcode::Mov && i.operands.size() == 2)
    forAll([&](int lane) { return x[lane]; });
  else if (i.opcode == Opcode::Mov)
    forEachLane(mask, [&](int lane) { move(i, registers, lane); });
  else if (i.opcode == Opcode::Selp)
    forAll([&](int lane) { return z[lane] & 1 ? x[lane] : y[lane]; });
  else if (i.opcode == Opcode::Setp && i.operands.size() == 3 && i.orders != 0)
    forAll([&](int lane) { return (compare(x[lane], y[lane], type) & i.orders) != 0; });
  else if (i.opcode == Opcode::Cvt && i.types[0].kind == 't')
    forAll([&](int lane) { return std::bit_cast<uint32_t>(roundToTf32(asFloat(x[lane]))); });
  else if (i.opcode == Opcode::Cvt && i.operands.size() == 2)
    forAll([&](int lane) { return convert(i, x[lane]); });
  else
    arithmetic(i.opcode);
}

void computeTogether(const Instruction &i, Lanes *registers) {
  if (i.opcode == Opcode::Mma)
    return multiplyMatrices(i, registers);
  Lanes values = registers[i.operands[1]];
  for (int lane = 0; lane < kLanes; ++lane) {
    auto operand = [&](int index) {
      return static_cast<uint32_t>(registers[i.operands[index]][lane]);
    };
    // Anything else would cut the warp into segments, or leave lanes out.
    if (operand(3) != kLanes - 1 || operand(4) != UINT32_MAX)
      refuse(i);
    uint32_t from = i.has(Modifier::Bfly) ? lane ^ operand(2) : operand(2);
    registers[i.operands[0]][lane] = values[from % kLanes];
  }
}

} // namespace neb::fake
