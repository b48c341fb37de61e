// Normalisations. The IR normalises the last axis, so the normalised axes are merged into it.
#include "frontends/onnx/operators/Common.h"

namespace neb::onnx_import {
namespace {

Result<double> readEpsilon(Node &node) {
  // Statistics are always kept in f32.
  node.ignoreAttribute("stash_type");
  double epsilon = node.floatAttribute("epsilon").value_or(1e-5);
  if (!(epsilon >= 0 && std::isfinite(epsilon)))
    return badInput("epsilon must be finite and not negative, but is {}", epsilon);
  return epsilon;
}

Value mergeFrom(Builder &b, Value input, int64_t axis) {
  Shape shape(shapeOf(input).take_front(axis));
  shape.push_back(product(shapeOf(input).drop_front(axis)));
  return b.reshape(input, shape);
}

/// Normalises over the axes from `axis` on. `scale` and `bias` broadcast to `input`, or are null.
Value normalize(Builder &b, bool centres, Value input, int64_t axis, Value scale, Value bias,
                double epsilon) {
  Value merged = mergeFrom(b, input, axis);
  Sizes inner = shapeOf(input).drop_front(axis);
  // The op takes a scale and bias that are the same for every row; any other follows it.
  bool isFused = llvm::all_of(Values{scale, bias}, [&](Value operand) {
    return !operand || rankOf(operand) <= std::ssize(inner);
  });
  auto asVector = [&](Value operand, double neutral) {
    return operand && isFused ? b.reshape(b.broadcast(operand, inner), product(inner))
                              : b.splat(product(inner), elementTypeOf(input), neutral);
  };
  Value result, weights = asVector(scale, 1);
  if (centres)
    result = b.create<LayerNormOp>(merged.getType(), merged, weights, asVector(bias, 0), epsilon);
  else
    result = b.create<RmsNormOp>(merged.getType(), merged, weights, epsilon);
  result = b.reshape(result, shapeOf(input));
  if (scale && !isFused)
    result = b.mul(result, scale);
  return bias && !isFused ? b.add(result, bias) : result;
}

template <bool Centres>
Result<Outputs> importLayerNormalization(Node &node, Builder &b) {
  Value input = node.input(0), scale = node.input(1), bias = node.input(2);
  NEB_ASSIGN(int64_t axis, node.axisOf(input, -1));
  NEB_ASSIGN(double epsilon, readEpsilon(node));
  NEB_TRY(checkBroadcastsTo(scale, shapeOf(input)));
  NEB_TRY(checkBroadcastsTo(bias ? bias : scale, shapeOf(input)));
  Values outputs = {normalize(b, Centres, input, axis, scale, bias, epsilon)};
  if (Centres && node.outputCount() > 1) {
    auto axes = llvm::to_vector(llvm::seq(axis, rankOf(input)));
    Value mean = b.mean(input, axes);
    Value centred = b.sub(input, mean);
    Value variance = b.mean(b.mul(centred, centred), axes);
    outputs.append({mean, b.unary(UnaryKind::Rsqrt, b.add(variance, epsilon))});
  }
  return outputs;
}

/// Inputs 1 and later, which have a value for each channel, shaped to broadcast over input 0.
Result<Values> readPerChannel(Node &node, Builder &b) {
  Value input = node.input(0);
  NEB_TRY(checkRank(input, 2));
  int64_t channels = shapeOf(input)[1];
  Values inputs = node.inputs(), shaped;
  for (Value operand : llvm::drop_begin(inputs)) {
    if (shapeOf(operand) != Sizes(channels))
      return badInput("the shape {} does not have a value for each of {} channels",
                      formatShape(shapeOf(operand)), channels);
    shaped.push_back(b.reshape(operand, shapeAlong(rankOf(input), 1, channels)));
  }
  return shaped;
}

Result<Outputs> importBatchNormalization(Node &node, Builder &b) {
  node.ignoreAttribute("momentum");
  if (node.flag("training_mode") || node.outputCount() > 1)
    return badInput("training mode is not supported, since its statistics would depend on the "
                    "micro-batches; export this layer in evaluation mode");
  NEB_ASSIGN(double epsilon, readEpsilon(node));
  NEB_ASSIGN(Values operands, readPerChannel(node, b));
  Value scale = operands[0], bias = operands[1], mean = operands[2], variance = operands[3];
  Value factor = b.mul(scale, b.unary(UnaryKind::Rsqrt, b.add(variance, epsilon)));
  return b.add(b.mul(b.sub(node.input(0), mean), factor), bias);
}

/// Without `num_groups`, each channel is a group: that is `InstanceNormalization`.
Result<Outputs> importGroupNormalization(Node &node, Builder &b) {
  Value input = node.input(0);
  NEB_ASSIGN(double epsilon, readEpsilon(node));
  NEB_ASSIGN(Values operands, readPerChannel(node, b));
  Sizes shape = shapeOf(input);
  int64_t groups = node.intAttribute("num_groups").value_or(shape[1]);
  if (groups < 1 || shape[1] % groups != 0)
    return badInput("{} channels do not make {} groups", shape[1], groups);
  Value grouped = b.reshape(input, {shape[0], groups, product(shape.drop_front()) / groups});
  Value normal = b.reshape(normalize(b, true, grouped, 2, {}, {}, epsilon), shape);
  return b.add(b.mul(normal, operands[0]), operands[1]);
}

Result<Outputs> importLpNormalization(Node &node, Builder &b) {
  Value input = node.input(0);
  NEB_ASSIGN(int64_t axis, node.axisOf(input, -1));
  int64_t order = node.intAttribute("p").value_or(2);
  if (order != 1 && order != 2)
    return badInput("p must be 1 or 2, but is {}", order);
  Value total = b.sum(order == 1 ? b.unary(UnaryKind::Abs, input) : b.mul(input, input), axis);
  total = b.select(b.compare(Predicate::Eq, total, 0), 1, total);
  return b.div(input, order == 1 ? total : b.unary(UnaryKind::Sqrt, total));
}

constexpr Operator kOperators[] = {
    {"BatchNormalization", 9, "FFFFF", importBatchNormalization,
     "Not in training mode; the running statistics stay fixed"},
    {"GroupNormalization", 21, "FFF", importGroupNormalization},
    {"InstanceNormalization", 6, "FFF", importGroupNormalization},
    {"LayerNormalization", 1, "FF?F", importLayerNormalization<true>},
    {"LpNormalization", 1, "F", importLpNormalization},
    {"RMSNormalization", 23, "FF", importLayerNormalization<false>},
};

} // namespace

llvm::ArrayRef<Operator> normalizationOperators() { return kOperators; }

} // namespace neb::onnx_import
