#include "backends/fusion/Arithmetic.h"

#include <mlir/Dialect/Arith/IR/Arith.h>
#include <mlir/Dialect/Math/IR/Math.h>
#include <mlir/IR/TypeUtilities.h>

#include <cmath>

namespace neb::fusion {

using mlir::Type;
using mlir::Value;
namespace arith = mlir::arith;
namespace math = mlir::math;

Type registerType(Type element) {
  return element.isF16() || element.isBF16() ? mlir::IntegerType::get(element.getContext(), 16)
                                             : element;
}

Type memoryType(Type element) {
  return element.isInteger(1) ? mlir::IntegerType::get(element.getContext(), 8)
                              : registerType(element);
}

Type shapedLike(Type like, Type element) {
  auto vector = llvm::dyn_cast<mlir::VectorType>(like);
  return vector ? vector.clone(element) : element;
}

Value emitConstant(mlir::ImplicitLocOpBuilder &builder, mlir::TypedAttr value, Type like) {
  Type element = registerType(value.getType());
  if (element != value.getType())
    value = builder.getIntegerAttr(element,
                                   llvm::cast<mlir::FloatAttr>(value).getValue().bitcastToAPInt());
  if (auto vector = llvm::dyn_cast<mlir::VectorType>(shapedLike(like, element)))
    value = mlir::DenseElementsAttr::get(vector, mlir::Attribute(value));
  return arith::ConstantOp::create(builder, value);
}

namespace {

class Emitter {
public:
  explicit Emitter(mlir::ImplicitLocOpBuilder &builder) : builder(builder) {}

  Value unary(UnaryKind kind, Value x) {
    switch (kind) {
    case UnaryKind::Neg:
      return isReal(x) ? op<arith::NegFOp>(x) : op<arith::SubIOp>(number(x, 0), x);
    case UnaryKind::Abs:
      return isReal(x) ? op<math::AbsFOp>(x) : op<math::AbsIOp>(x);
    case UnaryKind::Sign:
      return select(compare(Predicate::Gt, x, number(x, 0)), number(x, 1),
                    select(compare(Predicate::Lt, x, number(x, 0)), number(x, -1), x));
    case UnaryKind::Not:
      return op<arith::XOrIOp>(x, number(x, -1));
    case UnaryKind::Floor:
      return op<math::FloorOp>(x);
    case UnaryKind::Ceil:
      return op<math::CeilOp>(x);
    case UnaryKind::Round:
      return op<math::RoundEvenOp>(x);
    case UnaryKind::Exp:
      return op<math::ExpOp>(x);
    case UnaryKind::Expm1:
      return op<math::ExpM1Op>(x);
    case UnaryKind::Log:
      return op<math::LogOp>(x);
    case UnaryKind::Log1p:
      return op<math::Log1pOp>(x);
    case UnaryKind::Sqrt:
      return op<math::SqrtOp>(x);
    case UnaryKind::Rsqrt:
      return op<arith::DivFOp>(number(x, 1), op<math::SqrtOp>(x));
    case UnaryKind::Sin:
      return op<math::SinOp>(x);
    case UnaryKind::Cos:
      return op<math::CosOp>(x);
    case UnaryKind::Tanh:
      return op<math::TanhOp>(x);
    case UnaryKind::Erf:
      return erf(x);
    case UnaryKind::Sigmoid:
      return op<arith::DivFOp>(
          number(x, 1), op<arith::AddFOp>(number(x, 1), op<math::ExpOp>(op<arith::NegFOp>(x))));
    }
    llvm_unreachable("unknown unary function");
  }

  Value binary(BinaryKind kind, Value a, Value b) {
    switch (kind) {
    case BinaryKind::Add:
      return either<arith::AddFOp, arith::AddIOp>(a, b);
    case BinaryKind::Sub:
      return either<arith::SubFOp, arith::SubIOp>(a, b);
    case BinaryKind::Mul:
      return either<arith::MulFOp, arith::MulIOp>(a, b);
    case BinaryKind::Div:
      return isReal(a) ? op<arith::DivFOp>(a, b) : divide(a, b);
    case BinaryKind::Rem:
      return isReal(a) ? op<arith::RemFOp>(a, b) : op<arith::RemSIOp>(a, safeDivisor(b));
    case BinaryKind::Pow:
      return op<math::PowFOp>(a, b);
    case BinaryKind::Max:
      return isReal(a) ? extreme(Predicate::Gt, a, b) : op<arith::MaxSIOp>(a, b);
    case BinaryKind::Min:
      return isReal(a) ? extreme(Predicate::Lt, a, b) : op<arith::MinSIOp>(a, b);
    case BinaryKind::And:
      return op<arith::AndIOp>(a, b);
    case BinaryKind::Or:
      return op<arith::OrIOp>(a, b);
    case BinaryKind::Xor:
      return op<arith::XOrIOp>(a, b);
    case BinaryKind::Shl:
      return shift<arith::ShLIOp>(a, b);
    case BinaryKind::Shr:
      return shift<arith::ShRUIOp>(a, b);
    }
    llvm_unreachable("unknown binary function");
  }

  Value compare(Predicate predicate, Value a, Value b) {
    using F = arith::CmpFPredicate;
    using I = arith::CmpIPredicate;
    // In the order of `Predicate`.
    constexpr F kReal[] = {F::OEQ, F::UNE, F::OLT, F::OLE, F::OGT, F::OGE};
    constexpr I kSigned[] = {I::eq, I::ne, I::slt, I::sle, I::sgt, I::sge};
    constexpr I kBoolean[] = {I::eq, I::ne, I::ult, I::ule, I::ugt, I::uge};
    auto index = llvm::to_underlying(predicate);
    if (isReal(a))
      return op<arith::CmpFOp>(kReal[index], a, b);
    return op<arith::CmpIOp>((widthOf(a) == 1 ? kBoolean : kSigned)[index], a, b);
  }

  Value select(Value condition, Value onTrue, Value onFalse) {
    return op<arith::SelectOp>(condition, onTrue, onFalse);
  }

  Value convert(Value x, Type from, Type to) {
    Type f32 = builder.getF32Type();
    if (from == to)
      return x;
    if (from.isF16())
      return convert(cast<arith::ExtFOp>(cast<arith::BitcastOp>(x, from), f32), f32, to);
    if (from.isBF16()) {
      Value bits = cast<arith::ExtUIOp>(x, builder.getI32Type());
      return convert(cast<arith::BitcastOp>(op<arith::ShLIOp>(bits, number(bits, 16)), f32), f32,
                     to);
    }
    if (to.isF16())
      return cast<arith::BitcastOp>(cast<arith::TruncFOp>(convert(x, from, f32), to),
                                    registerType(to));
    if (to.isBF16())
      return roundToBfloat(convert(x, from, f32));
    if (to.isInteger(1))
      return compare(Predicate::Ne, x, number(x, 0));
    if (from.isInteger(1))
      return to.isFloat() ? cast<arith::UIToFPOp>(x, to) : cast<arith::ExtUIOp>(x, to);
    if (from.isFloat())
      return saturate(x, to);
    if (to.isFloat())
      return cast<arith::SIToFPOp>(x, to);
    return to.getIntOrFloatBitWidth() > widthOf(x) ? cast<arith::ExtSIOp>(x, to)
                                                   : cast<arith::TruncIOp>(x, to);
  }

private:
  static Type elementOf(Value x) { return mlir::getElementTypeOrSelf(x); }
  static bool isReal(Value x) { return elementOf(x).isFloat(); }
  static unsigned widthOf(Value x) { return elementOf(x).getIntOrFloatBitWidth(); }

  template <typename Op, typename... Args>
  Value op(Args... args) {
    return Op::create(builder, args...);
  }
  template <typename Op>
  Value cast(Value x, Type element) {
    return op<Op>(shapedLike(x.getType(), element), x);
  }
  template <typename RealOp, typename IntegerOp>
  Value either(Value a, Value b) {
    return isReal(a) ? op<RealOp>(a, b) : op<IntegerOp>(a, b);
  }

  Value integer(Value like, const llvm::APInt &value) {
    return emitConstant(builder, builder.getIntegerAttr(elementOf(like), value), like.getType());
  }
  Value number(Value like, double value) {
    if (isReal(like))
      return emitConstant(builder, builder.getFloatAttr(elementOf(like), value), like.getType());
    return integer(like, llvm::APInt(64, static_cast<int64_t>(value), true).trunc(widthOf(like)));
  }

  /// Passes a NaN on. `arith.maximumf` also orders the two zeros, which doubles its cost.
  Value extreme(Predicate predicate, Value a, Value b) {
    return select(compare(Predicate::Ne, a, a), a, select(compare(predicate, a, b), a, b));
  }

  /// The coefficients descend in degree.
  Value polynomial(Value x, llvm::ArrayRef<double> coefficients) {
    Value sum = number(x, coefficients.front());
    for (double coefficient : coefficients.drop_front())
      sum = op<math::FmaOp>(sum, x, number(x, coefficient));
    return sum;
  }

  /// One rational function, with the coefficients that XLA uses. MLIR's own picks among three for
  /// each element, and takes twice as long.
  Value erf(Value x) {
    constexpr double kSaturation = 3.8325069; // From here on, erf rounds to one.
    Value square = op<arith::MulFOp>(x, x);
    Value above =
        polynomial(square, {2.2905066e-4, 3.4082910e-3, 5.0955695e-2, 1.8520832e-1, 1.1283791435});
    Value below = polynomial(square, {-1.1791603e-7, 2.3547966e-5, 1.0179625e-3, 1.4070470e-2,
                                      1.1098505e-1, 4.9746925e-1, 1});
    return select(compare(Predicate::Ge, square, number(x, kSaturation * kSaturation)),
                  op<math::CopySignOp>(number(x, 1), x),
                  op<arith::DivFOp>(op<arith::MulFOp>(x, above), below));
  }

  /// Division traps on zero, and on the least integer over minus one. One stands in for both.
  Value safeDivisor(Value b) {
    Value traps = op<arith::OrIOp>(compare(Predicate::Eq, b, number(b, 0)),
                                   compare(Predicate::Eq, b, number(b, -1)));
    return select(traps, number(b, 1), b);
  }

  Value divide(Value a, Value b) {
    // Over zero and minus one, the quotient is the product.
    Value divisor = safeDivisor(b);
    return select(compare(Predicate::Eq, divisor, b), op<arith::DivSIOp>(a, divisor),
                  op<arith::MulIOp>(a, b));
  }

  template <typename Op>
  Value shift(Value a, Value b) {
    Value fits = op<arith::CmpIOp>(arith::CmpIPredicate::ult, b, number(b, widthOf(b)));
    return select(fits, op<Op>(a, b), number(a, 0));
  }

  Value saturate(Value x, Type to) {
    unsigned width = to.getIntOrFloatBitWidth();
    double limit = std::ldexp(1, static_cast<int>(width) - 1);
    Value result = cast<arith::FPToSIOp>(x, to);
    result = select(compare(Predicate::Ge, x, number(x, limit)),
                    integer(result, llvm::APInt::getSignedMaxValue(width)), result);
    result = select(compare(Predicate::Le, x, number(x, -limit)),
                    integer(result, llvm::APInt::getSignedMinValue(width)), result);
    return select(compare(Predicate::Ne, x, x), number(result, 0), result);
  }

  /// To nearest even. Rounding could carry a NaN's payload into infinity, so a NaN is set apart.
  Value roundToBfloat(Value x) {
    Value bits = cast<arith::BitcastOp>(x, builder.getI32Type());
    Value odd = op<arith::AndIOp>(op<arith::ShRUIOp>(bits, number(bits, 16)), number(bits, 1));
    Value rounded = op<arith::AddIOp>(bits, op<arith::AddIOp>(odd, number(bits, 0x7fff)));
    rounded = select(compare(Predicate::Ne, x, x), number(bits, 0x7fc00000), rounded);
    return cast<arith::TruncIOp>(op<arith::ShRUIOp>(rounded, number(bits, 16)),
                                 builder.getI16Type());
  }

  mlir::ImplicitLocOpBuilder &builder;
};

} // namespace

Value emitMap(mlir::ImplicitLocOpBuilder &builder, Function function, mlir::ValueRange operands,
              Type from, Type to) {
  Emitter emitter(builder);
  if (auto *kind = std::get_if<UnaryKind>(&function))
    return emitter.unary(*kind, operands[0]);
  if (auto *kind = std::get_if<BinaryKind>(&function))
    return emitter.binary(*kind, operands[0], operands[1]);
  if (auto *predicate = std::get_if<Predicate>(&function))
    return emitter.compare(*predicate, operands[0], operands[1]);
  if (function == Function(Movement::Select))
    return emitter.select(operands[0], operands[1], operands[2]);
  return emitter.convert(operands[0], from, to);
}

} // namespace neb::fusion
