#include "passes/autodiff/Rules.h"

#include <numbers>

using namespace mlir;

namespace neb {
namespace {

/// The derivative of `y = kind(x)`, or null for a function that is constant in pieces.
Value derivative(Builder &b, UnaryKind kind, Value x, Value y) {
  switch (kind) {
  case UnaryKind::Neg:
    return b.splatLike(x, -1);
  case UnaryKind::Abs:
    return b.unary(UnaryKind::Sign, x);
  case UnaryKind::Exp:
    return y;
  case UnaryKind::Expm1:
    return b.add(y, 1);
  case UnaryKind::Log:
    return b.div(1, x);
  case UnaryKind::Log1p:
    return b.div(1, b.add(x, 1));
  case UnaryKind::Sqrt:
    return b.div(0.5, y);
  case UnaryKind::Rsqrt:
    return b.mul(b.div(y, x), -0.5);
  case UnaryKind::Sin:
    return b.unary(UnaryKind::Cos, x);
  case UnaryKind::Cos:
    return b.unary(UnaryKind::Neg, b.unary(UnaryKind::Sin, x));
  case UnaryKind::Tanh:
    return b.sub(1, b.mul(y, y));
  case UnaryKind::Erf:
    return b.mul(b.unary(UnaryKind::Exp, b.unary(UnaryKind::Neg, b.mul(x, x))),
                 2 * std::numbers::inv_sqrtpi);
  case UnaryKind::Sigmoid:
    return b.mul(y, b.sub(1, y));
  case UnaryKind::Sign:
  case UnaryKind::Not:
  case UnaryKind::Floor:
  case UnaryKind::Ceil:
  case UnaryKind::Round:
    return {};
  }
  llvm_unreachable("every kind is handled");
}

void rule(UnaryOp op, Pullback &p) {
  if (Value slope = derivative(p, op.getKind(), op.getInput(), op))
    p.give(op.getInput(), p.mul(p.gradient, slope));
}

void giveToChosen(Pullback &p, Value condition, Value onTrue, Value onFalse) {
  p.give(onTrue, p.select(condition, p.gradient, 0));
  p.give(onFalse, p.select(condition, 0, p.gradient));
}

void rule(BinaryOp op, Pullback &p) {
  Value x = op.getLhs(), y = op.getRhs(), g = p.gradient;
  switch (op.getKind()) {
  case BinaryKind::Add:
    p.give(x, g);
    return p.give(y, g);
  case BinaryKind::Sub:
    p.give(x, g);
    return p.give(y, p.unary(UnaryKind::Neg, g));
  case BinaryKind::Mul:
    p.give(x, p.mul(g, y));
    return p.give(y, p.mul(g, x));
  case BinaryKind::Div: {
    Value share = p.div(g, y);
    p.give(x, share);
    return p.give(y, p.unary(UnaryKind::Neg, p.mul(share, op)));
  }
  case BinaryKind::Rem: // z = x - n y for a whole n, so dz/dy = -n = (z - x) / y.
    p.give(x, g);
    return p.give(y, p.mul(g, p.div(p.sub(op, x), y)));
  case BinaryKind::Pow: {
    // The selects give the limits at an exponent or a base of zero, where the formulas give NaN.
    Value byBase = p.mul(y, p.binary(BinaryKind::Pow, x, p.sub(y, 1)));
    Value byExponent = p.mul(op, p.unary(UnaryKind::Log, x));
    p.give(x, p.mul(g, p.select(p.compare(Predicate::Eq, y, 0), 0, byBase)));
    return p.give(y, p.mul(g, p.select(p.compare(Predicate::Eq, x, 0), 0, byExponent)));
  }
  // A tie goes to the right, so that ReLU, `max(x, 0)`, has slope zero at zero as in PyTorch.
  case BinaryKind::Max:
    return giveToChosen(p, p.compare(Predicate::Gt, x, y), x, y);
  case BinaryKind::Min:
    return giveToChosen(p, p.compare(Predicate::Lt, x, y), x, y);
  default:
    llvm_unreachable("the other kinds take only integers, which have no gradient");
  }
}

void rule(SelectOp op, Pullback &p) {
  giveToChosen(p, op.getCondition(), op.getOnTrue(), op.getOnFalse());
}

void rule(ConvertOp op, Pullback &p) {
  p.give(op.getInput(), p.convert(p.gradient, elementTypeOf(op.getInput())));
}

} // namespace

void attachElementwiseRules(MLIRContext &context) {
  attachRule<UnaryOp, rule>(context);
  attachRule<BinaryOp, rule>(context);
  attachRule<SelectOp, rule>(context);
  attachRule<ConvertOp, rule>(context);
}

} // namespace neb
