#include "ir/semantics/Kernels.h"

#include <cmath>

namespace neb::kernels {
namespace {

double apply(UnaryKind kind, double x) {
  // clang-format off
  switch (kind) {
  case UnaryKind::Neg:     return -x;
  case UnaryKind::Abs:     return std::abs(x);
  case UnaryKind::Sign:    return x > 0 ? 1 : x < 0 ? -1 : x;
  case UnaryKind::Floor:   return std::floor(x);
  case UnaryKind::Ceil:    return std::ceil(x);
  case UnaryKind::Round:   return std::nearbyint(x);
  case UnaryKind::Exp:     return std::exp(x);
  case UnaryKind::Expm1:   return std::expm1(x);
  case UnaryKind::Log:     return std::log(x);
  case UnaryKind::Log1p:   return std::log1p(x);
  case UnaryKind::Sqrt:    return std::sqrt(x);
  case UnaryKind::Rsqrt:   return 1 / std::sqrt(x);
  case UnaryKind::Sin:     return std::sin(x);
  case UnaryKind::Cos:     return std::cos(x);
  case UnaryKind::Tanh:    return std::tanh(x);
  case UnaryKind::Erf:     return std::erf(x);
  case UnaryKind::Sigmoid: return 1 / (1 + std::exp(-x));
  default:                 llvm_unreachable("the verifier refuses this kind on floats");
  }
  // clang-format on
}

int64_t apply(UnaryKind kind, int64_t x) {
  uint64_t bits = x; // Unsigned arithmetic wraps round.
  // clang-format off
  switch (kind) {
  case UnaryKind::Neg:  return -bits;
  case UnaryKind::Abs:  return x < 0 ? -bits : bits;
  case UnaryKind::Sign: return (x > 0) - (x < 0);
  case UnaryKind::Not:  return ~x;
  default:              llvm_unreachable("the verifier refuses this kind on integers");
  }
  // clang-format on
}

double apply(BinaryKind kind, double x, double y) {
  // clang-format off
  switch (kind) {
  case BinaryKind::Add: return x + y;
  case BinaryKind::Sub: return x - y;
  case BinaryKind::Mul: return x * y;
  case BinaryKind::Div: return x / y;
  case BinaryKind::Rem: return std::fmod(x, y);
  case BinaryKind::Pow: return std::pow(x, y);
  case BinaryKind::Max: return x > y || std::isnan(x) ? x : y;
  case BinaryKind::Min: return x < y || std::isnan(x) ? x : y;
  default:              llvm_unreachable("the verifier refuses this kind on floats");
  }
  // clang-format on
}

int64_t apply(BinaryKind kind, int64_t x, int64_t y, unsigned width) {
  uint64_t a = x, b = y;
  // clang-format off
  switch (kind) {
  case BinaryKind::Add: return a + b;
  case BinaryKind::Sub: return a - b;
  case BinaryKind::Mul: return a * b;
  case BinaryKind::Div: return y == 0 ? 0 : y == -1 ? -a : x / y;
  case BinaryKind::Rem: return y == 0 || y == -1 ? 0 : x % y;
  case BinaryKind::Max: return std::max(x, y);
  case BinaryKind::Min: return std::min(x, y);
  case BinaryKind::And: return x & y;
  case BinaryKind::Or:  return x | y;
  case BinaryKind::Xor: return x ^ y;
  case BinaryKind::Shl: return b >= width ? 0 : a << b;
  case BinaryKind::Shr: return b >= width ? 0 : (a & llvm::maxUIntN(width)) >> b;
  default:              llvm_unreachable("the verifier refuses this kind on integers");
  }
  // clang-format on
}

template <typename T>
bool holds(Predicate predicate, T x, T y) {
  // clang-format off
  switch (predicate) {
  case Predicate::Eq: return x == y;
  case Predicate::Ne: return x != y;
  case Predicate::Lt: return x < y;
  case Predicate::Le: return x <= y;
  case Predicate::Gt: return x > y;
  case Predicate::Ge: return x >= y;
  }
  // clang-format on
  llvm_unreachable("every predicate is handled");
}

int64_t saturate(double x, unsigned width) {
  double bound = std::ldexp(1, width - 1);
  if (std::isnan(x))
    return 0;
  return x >= bound ? llvm::maxIntN(width) : static_cast<int64_t>(std::max(x, -bound));
}

} // namespace

void combine(BinaryKind kind, Tensor &target, int64_t index, const Tensor &lhs, int64_t lhsIndex,
             const Tensor &rhs, int64_t rhsIndex) {
  if (target.isReal())
    target.reals[index] = apply(kind, lhs.reals[lhsIndex], rhs.reals[rhsIndex]);
  else
    target.integers[index] = apply(kind, lhs.integers[lhsIndex], rhs.integers[rhsIndex],
                                   target.type.getElementTypeBitWidth());
}

void run(ConstantOp op, Frame frame) { frame.result() = Tensor(op.getValue()); }

void run(IotaOp op, Frame frame) {
  Tensor &result = frame.result();
  int64_t axis = op.getAxis();
  forEachIndex(result.shape(), [&](Index index, int64_t i) {
    if (result.isReal())
      result.reals[i] = index[axis];
    else
      result.integers[i] = index[axis];
  });
}

void run(UnaryOp op, Frame frame) {
  Tensor &result = frame.result() = frame[op.getInput()];
  UnaryKind kind = op.getKind();
  for (double &x : result.reals)
    x = apply(kind, x);
  for (int64_t &x : result.integers)
    x = apply(kind, x);
}

void run(BinaryOp op, Frame frame) {
  const Tensor &lhs = frame[op.getLhs()], &rhs = frame[op.getRhs()];
  BinaryKind kind = op.getKind();
  for (int64_t i = 0; i < lhs.size(); ++i)
    combine(kind, frame.result(), i, lhs, i, rhs, i);
}

void run(CompareOp op, Frame frame) {
  const Tensor &lhs = frame[op.getLhs()], &rhs = frame[op.getRhs()];
  Predicate predicate = op.getPredicate();
  for (auto [i, result] : llvm::enumerate(frame.result().integers))
    result = lhs.isReal() ? holds(predicate, lhs.reals[i], rhs.reals[i])
                          : holds(predicate, lhs.integers[i], rhs.integers[i]);
}

void run(SelectOp op, Frame frame) {
  const Tensor &onTrue = frame[op.getOnTrue()], &onFalse = frame[op.getOnFalse()];
  for (auto [i, condition] : llvm::enumerate(frame[op.getCondition()].integers))
    frame.result().copyElement(i, condition ? onTrue : onFalse, i);
}

void run(ConvertOp op, Frame frame) {
  const Tensor &input = frame[op.getInput()];
  Tensor &result = frame.result();
  unsigned width = result.type.getElementTypeBitWidth();
  for (int64_t i = 0; i < result.size(); ++i) {
    if (result.isReal())
      result.reals[i] = input.number(i);
    else if (width == 1)
      result.integers[i] = input.number(i) != 0;
    else
      result.integers[i] = input.isReal() ? saturate(input.reals[i], width) : input.integers[i];
  }
}

} // namespace neb::kernels
