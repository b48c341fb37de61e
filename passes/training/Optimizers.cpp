#include "passes/training/Optimizers.h"

#include "passes/training/Moments.h"

#include <cmath>

using namespace mlir;

namespace neb {
namespace {

/// `1 - beta^step`. Written plainly, it would lose four digits in `f32` at the first steps.
Value biasCorrection(Builder &b, double beta, Value step) {
  if (beta == 0)
    return b.splatLike(step, 1);
  return b.unary(UnaryKind::Neg, b.unary(UnaryKind::Expm1, b.mul(step, std::log(beta))));
}

UpdateRule buildAdamW(Builder &b, SymbolTable &symbols, OptimizerOp op, Value rate, Value step) {
  Value kept = b.sub(1, b.mul(rate, op.getWeightDecay()));
  Value stepSize = b.div(rate, biasCorrection(b, op.getBeta1(), step));
  Value unbias = b.unary(UnaryKind::Rsqrt, biasCorrection(b, op.getBeta2(), step));
  return [=, &b, &symbols](VariableOp weight, Value sum, Value factor, bool decays) mutable {
    using enum Moment::Form;
    bool inBytes = op.getKind() == OptimizerKind::AdamW8Bit && Moment::suitsBytes(weight);
    // All the arithmetic has one shape, so that it is one pass over the weight.
    Shape shape = inBytes ? Shape{sizeOf(sum) / kMomentBlock, kMomentBlock} : Shape(shapeOf(sum));
    Value gradient = b.mul(b.reshape(sum, shape), factor);
    Value mean = Moment(b, symbols, weight, "exp_avg", inBytes ? SignedBytes : Exact)
                     .advance(op.getBeta1(), b.mul(gradient, 1 - op.getBeta1()));
    Value square = Moment(b, symbols, weight, "exp_avg_sq", inBytes ? SquaredBytes : Exact)
                       .advance(op.getBeta2(), b.mul(b.mul(gradient, gradient), 1 - op.getBeta2()));
    Value spread = b.add(b.mul(b.unary(UnaryKind::Sqrt, square), unbias), op.getEpsilon());
    Value change = b.mul(b.div(mean, spread), stepSize);
    Value old = b.reshape(b.read(weight), shape);
    Value next = b.sub(decays ? b.mul(old, kept) : old, change);
    b.create<WriteOp>(b.reshape(next, shapeOf(sum)), weight.getName());
  };
}

UpdateRule buildSgd(Builder &b, SymbolTable &symbols, OptimizerOp op, Value rate) {
  return [=, &b, &symbols](VariableOp weight, Value sum, Value factor, bool decays) mutable {
    Value direction = b.mul(sum, factor), value = b.read(weight);
    if (decays && op.getWeightDecay() != 0)
      direction = b.add(direction, b.mul(value, op.getWeightDecay()));
    if (op.getMomentum() != 0)
      direction = Moment(b, symbols, weight, "momentum_buffer", Moment::Form::Exact)
                      .advance(op.getMomentum(), direction);
    b.create<WriteOp>(b.sub(value, b.mul(direction, rate)), weight.getName());
  };
}

} // namespace

UpdateRule buildUpdateRule(Builder &b, SymbolTable &symbols, OptimizerOp optimizer,
                           Value learningRate, Value step) {
  switch (optimizer.getKind()) {
  case OptimizerKind::AdamW:
  case OptimizerKind::AdamW8Bit:
    return buildAdamW(b, symbols, optimizer, learningRate, step);
  case OptimizerKind::Sgd:
    return buildSgd(b, symbols, optimizer, learningRate);
  }
  llvm_unreachable("every optimizer is handled");
}

} // namespace neb
