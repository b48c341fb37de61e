#include "passes/training/Optimizers.h"

#include <cmath>

using namespace mlir;

namespace neb {
namespace {

/// Sets the weight's state of this name to `decay * state + term`, and returns that.
Value advanceState(Builder &b, SymbolTable &symbols, VariableOp weight, StringRef name,
                   double decay, Value term) {
  OpBuilder apart(weight.getContext());
  auto state = VariableOp::create(apart, weight.getLoc(), VariableKind::State,
                                  (weight.getName() + "." + name).str(), weight.getType(),
                                  weight.getDeviceAttr(), weight.getNameAttr());
  state.setScope(weight.getScope());
  state.setSharding(Sharding::Sliced);
  symbols.insert(state, std::next(Block::iterator(weight)));

  Value advanced = b.add(b.mul(b.read(state), decay), term);
  b.create<WriteOp>(advanced, state.getName());
  return advanced;
}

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
  return [=, &b, &symbols](VariableOp weight, Value gradient) mutable {
    Value mean = advanceState(b, symbols, weight, "exp_avg", op.getBeta1(),
                              b.mul(gradient, 1 - op.getBeta1()));
    Value square = advanceState(b, symbols, weight, "exp_avg_sq", op.getBeta2(),
                                b.mul(b.mul(gradient, gradient), 1 - op.getBeta2()));
    Value spread = b.add(b.mul(b.unary(UnaryKind::Sqrt, square), unbias), op.getEpsilon());
    Value change = b.mul(b.div(mean, spread), stepSize);
    b.create<WriteOp>(b.sub(b.mul(b.read(weight), kept), change), weight.getName());
  };
}

UpdateRule buildSgd(Builder &b, SymbolTable &symbols, OptimizerOp op, Value rate) {
  return [=, &b, &symbols](VariableOp weight, Value direction) mutable {
    Value value = b.read(weight);
    if (op.getWeightDecay() != 0)
      direction = b.add(direction, b.mul(value, op.getWeightDecay()));
    if (op.getMomentum() != 0)
      direction = advanceState(b, symbols, weight, "momentum_buffer", op.getMomentum(), direction);
    b.create<WriteOp>(b.sub(value, b.mul(direction, rate)), weight.getName());
  };
}

} // namespace

UpdateRule buildUpdateRule(Builder &b, SymbolTable &symbols, OptimizerOp optimizer,
                           Value learningRate, Value step) {
  switch (optimizer.getKind()) {
  case OptimizerKind::AdamW:
    return buildAdamW(b, symbols, optimizer, learningRate, step);
  case OptimizerKind::Sgd:
    return buildSgd(b, symbols, optimizer, learningRate);
  }
  llvm_unreachable("every optimizer is handled");
}

} // namespace neb
