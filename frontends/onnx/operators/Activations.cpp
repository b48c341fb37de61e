// Activation functions, softmax and dropout. The piecewise ones select rather than take a maximum,
// so that their gradient at a kink is PyTorch's and a NaN passes through.
#include "frontends/onnx/operators/Common.h"

namespace neb::onnx_import {
namespace {

Value whereAtMost(Builder &b, Value x, double bound, Operand below, Operand above) {
  return b.select(b.compare(Predicate::Le, x, bound), below, above);
}

Value whereAtLeast(Builder &b, Value x, double bound, Operand above, Operand below) {
  return b.select(b.compare(Predicate::Ge, x, bound), above, below);
}

Result<Outputs> importRelu(Node &node, Builder &b) {
  return whereAtMost(b, node.input(0), 0, 0, node.input(0));
}

Result<Outputs> importThresholdedRelu(Node &node, Builder &b) {
  return whereAtMost(b, node.input(0), node.floatAttribute("alpha").value_or(1), 0, node.input(0));
}

Result<Outputs> importLeakyRelu(Node &node, Builder &b) {
  Value x = node.input(0);
  return whereAtMost(b, x, 0, b.mul(x, node.floatAttribute("alpha").value_or(0.01)), x);
}

Result<Outputs> importPRelu(Node &node, Builder &b) {
  Value x = node.input(0);
  NEB_TRY(checkBroadcastsTo(node.input(1), shapeOf(x)));
  return whereAtMost(b, x, 0, b.mul(x, node.input(1)), x);
}

/// `alpha * expm1(x / width)` up to zero and `x` above. The branch that is not taken stays finite,
/// since its zero gradient times infinity would be NaN.
Value elu(Builder &b, Value x, double alpha, double width) {
  Value curve = b.unary(UnaryKind::Expm1, b.div(whereAtMost(b, x, 0, x, 0), width));
  return whereAtMost(b, x, 0, b.mul(curve, alpha), x);
}

Result<Outputs> importElu(Node &node, Builder &b) {
  return elu(b, node.input(0), node.floatAttribute("alpha").value_or(1), 1);
}

Result<Outputs> importCelu(Node &node, Builder &b) {
  double alpha = node.floatAttribute("alpha").value_or(1);
  return elu(b, node.input(0), alpha, alpha);
}

Result<Outputs> importSelu(Node &node, Builder &b) {
  Value unscaled = elu(b, node.input(0), node.floatAttribute("alpha").value_or(1.6732632424), 1);
  return b.mul(unscaled, node.floatAttribute("gamma").value_or(1.0507009874));
}

Value hardSigmoid(Builder &b, Value x, double alpha, double beta) {
  Value line = b.add(b.mul(x, alpha), beta);
  return whereAtMost(b, line, 0, 0, whereAtLeast(b, line, 1, 1, line));
}

Result<Outputs> importHardSigmoid(Node &node, Builder &b) {
  return hardSigmoid(b, node.input(0), node.floatAttribute("alpha").value_or(0.2),
                     node.floatAttribute("beta").value_or(0.5));
}

Result<Outputs> importHardSwish(Node &node, Builder &b) {
  return b.mul(node.input(0), hardSigmoid(b, node.input(0), 1.0 / 6, 0.5));
}

Value softplus(Builder &b, Value x) {
  // From here on the function equals `x` in f32, and soon the exponential would overflow.
  constexpr double kLinearFrom = 20;
  Value grown = b.unary(UnaryKind::Exp, whereAtLeast(b, x, kLinearFrom, 0, x));
  return whereAtLeast(b, x, kLinearFrom, x, b.unary(UnaryKind::Log1p, grown));
}

Result<Outputs> importSoftplus(Node &node, Builder &b) { return softplus(b, node.input(0)); }

Result<Outputs> importMish(Node &node, Builder &b) {
  return b.mul(node.input(0), b.unary(UnaryKind::Tanh, softplus(b, node.input(0))));
}

Result<Outputs> importSoftsign(Node &node, Builder &b) {
  return b.div(node.input(0), b.add(b.unary(UnaryKind::Abs, node.input(0)), 1));
}

Result<Outputs> importShrink(Node &node, Builder &b) {
  Value x = node.input(0);
  Value shrunk =
      b.sub(x, b.mul(b.unary(UnaryKind::Sign, x), node.floatAttribute("bias").value_or(0)));
  return whereAtMost(b, b.unary(UnaryKind::Abs, x), node.floatAttribute("lambd").value_or(0.5), 0,
                     shrunk);
}

Result<Outputs> importSigmoid(Node &node, Builder &b) {
  return b.unary(UnaryKind::Sigmoid, node.input(0));
}

Result<Outputs> importTanh(Node &node, Builder &b) {
  return b.unary(UnaryKind::Tanh, node.input(0));
}

Result<Outputs> importSwish(Node &node, Builder &b) {
  Value x = node.input(0);
  return b.mul(x, b.unary(UnaryKind::Sigmoid, b.mul(x, node.floatAttribute("alpha").value_or(1))));
}

Result<Outputs> importGelu(Node &node, Builder &b) {
  std::string approximation = node.stringAttribute("approximate").value_or("none");
  if (approximation != "none" && approximation != "tanh")
    return badInput("the approximation \"{}\" is not supported", approximation);
  return b.create<GeluOp>(node.input(0), approximation == "tanh");
}

Value softmax(Builder &b, Value input, int64_t axis) {
  int64_t last = rankOf(input) - 1;
  return moveAxis(b, b.create<SoftmaxOp>(moveAxis(b, input, axis, last)), last, axis);
}

Value hardmax(Builder &b, Value input, int64_t axis) {
  Value largest = b.argmax(input, axis);
  return b.convert(b.compare(Predicate::Eq, indicesAlong(b, shapeOf(input), axis), largest),
                   elementTypeOf(input));
}

using AxisFunction = Value (*)(Builder &, Value, int64_t);

template <AxisFunction Function>
Result<Outputs> importAlongAxis(Node &node, Builder &b) {
  NEB_ASSIGN(int64_t axis, node.axisOf(node.input(0), -1));
  return sizeOf(node.input(0)) == 0 ? node.input(0) : Function(b, node.input(0), axis);
}

/// Before opset 13, all axes from `axis` on count as one.
template <AxisFunction Function>
Result<Outputs> importFromAxis(Node &node, Builder &b) {
  Value input = node.input(0);
  NEB_ASSIGN(int64_t axis, node.axisOf(input, 1));
  if (sizeOf(input) == 0)
    return input;
  Shape merged(shapeOf(input).take_front(axis));
  merged.push_back(product(shapeOf(input).drop_front(axis)));
  return b.reshape(Function(b, b.reshape(input, merged), axis), shapeOf(input));
}

Result<Outputs> dropAt(double rate, Node &node, Builder &b) {
  if (!(rate >= 0 && rate < 1))
    return badInput("the ratio {} is not in [0, 1)", rate);
  Values outputs = {node.dropout(b, node.input(0), rate)};
  if (node.wantsOutput(1))
    outputs.push_back(
        b.compare(Predicate::Ne, node.dropout(b, b.splatLike(node.input(0), 1), rate), 0));
  return outputs;
}

/// Before opset 12 a graph cannot say that it trains, so nothing is dropped.
Result<Outputs> importInferenceDropout(Node &node, Builder &b) {
  node.ignoreAttribute("ratio");
  return dropAt(0, node, b);
}

Result<Outputs> importDropout(Node &node, Builder &b) {
  node.ignoreAttribute("seed");
  NEB_ASSIGN(int64_t isTraining, node.input(2) ? node.integer(2) : 0);
  if (!isTraining)
    return dropAt(0, node, b);
  NEB_ASSIGN(double rate, node.input(1) ? node.number(1) : 0.5);
  return dropAt(rate, node, b);
}

constexpr Operator kOperators[] = {
    {"Celu", 12, "F", importCelu},
    {"Dropout", 7, "F", importInferenceDropout},
    {"Dropout", 12, "f?fb", importDropout,
     "Constant `ratio` and `training_mode`; the job's seed replaces `seed`"},
    {"Elu", 6, "F", importElu},
    {"Gelu", 20, "F", importGelu},
    {"HardSigmoid", 6, "F", importHardSigmoid},
    {"HardSwish", 14, "F", importHardSwish},
    {"Hardmax", 1, "F", importFromAxis<hardmax>},
    {"Hardmax", 13, "F", importAlongAxis<hardmax>},
    {"LeakyRelu", 6, "F", importLeakyRelu},
    {"LogSoftmax", 1, "F", importFromAxis<logSoftmax>},
    {"LogSoftmax", 13, "F", importAlongAxis<logSoftmax>},
    {"Mish", 18, "F", importMish},
    {"PRelu", 7, "NN", importPRelu},
    {"Relu", 6, "N", importRelu},
    {"Selu", 6, "F", importSelu},
    {"Shrink", 9, "F", importShrink},
    {"Sigmoid", 6, "F", importSigmoid},
    {"Softmax", 1, "F", importFromAxis<softmax>},
    {"Softmax", 13, "F", importAlongAxis<softmax>, "A row of minus infinity gives zeros, not NaN"},
    {"Softplus", 1, "F", importSoftplus},
    {"Softsign", 1, "F", importSoftsign},
    {"Swish", 24, "F", importSwish},
    {"Tanh", 6, "F", importTanh},
    {"ThresholdedRelu", 10, "F", importThresholdedRelu},
};

} // namespace

Value logSoftmax(Builder &b, Value input, int64_t axis) {
  Value shifted = b.sub(input, b.reduce(ReduceKind::Max, input, axis));
  // The sum leaves out the one that the largest element adds, which would round the others away.
  Value isLargest =
      b.compare(Predicate::Eq, indicesAlong(b, shapeOf(input), axis), b.argmax(input, axis));
  Value powers =
      b.sub(b.unary(UnaryKind::Exp, shifted), b.convert(isLargest, elementTypeOf(input)));
  return b.sub(shifted, b.unary(UnaryKind::Log1p, b.sum(powers, axis)));
}

llvm::ArrayRef<Operator> activationOperators() { return kOperators; }

} // namespace neb::onnx_import
