// Losses that a graph computes itself. Scores are `[N, classes, ...]` and labels `[N, ...]`.
#include "frontends/onnx/operators/Common.h"

namespace neb::onnx_import {
namespace {

/// The labels as i64, negative for those that are ignored.
Result<Value> readLabels(Node &node, Builder &b) {
  Value scores = node.input(0), weights = node.input(2);
  NEB_TRY(checkRank(scores, 2));
  Shape expected(shapeOf(scores));
  int64_t classes = expected[1];
  expected.erase(expected.begin() + 1);
  if (classes == 0 || shapeOf(node.input(1)) != Sizes(expected) ||
      (weights && shapeOf(weights) != Sizes(classes)))
    return badInput("the labels or class weights do not fit scores of shape {}",
                    formatShape(shapeOf(scores)));
  std::optional<int64_t> ignored = node.intAttribute("ignore_index");
  IndexBounds bounds{0, classes - 1, fmt::format("the loss's {} classes", classes),
                     ignored.value_or(kIgnoredLabel)};
  NEB_ASSIGN(Value labels, checkIndices(node, b, node.input(1), bounds));
  labels = b.convert(labels, b.ops.getI64Type());
  if (ignored)
    return b.select(b.compare(Predicate::Eq, labels, integerConstant(b, *ignored)), -1, labels);
  return labels;
}

/// Weighs and reduces the loss of each label, which must be zero for an ignored one.
Result<Value> reduceLosses(Node &node, Builder &b, Value losses, Value labels) {
  Value weights = b.convert(b.compare(Predicate::Ge, labels, 0), elementTypeOf(losses));
  if (Value classWeights = node.input(2)) {
    weights = b.mul(weights, b.gather(classWeights, labels, 0));
    losses = b.mul(losses, weights);
  }
  std::string reduction = node.stringAttribute("reduction").value_or("mean");
  if (reduction == "none")
    return losses;
  Value total = b.sumTo(losses, {});
  if (reduction == "sum")
    return total;
  if (reduction == "mean")
    return b.div(total, b.sumTo(weights, {}));
  return badInput("the reduction \"{}\" is not supported", reduction);
}

Result<Outputs> importNegativeLogLikelihood(Node &node, Builder &b) {
  NEB_ASSIGN(Value labels, readLabels(node, b));
  Value picked = gatherElements(b, node.input(0), b.unsqueeze(labels, 1), 1);
  Value losses = b.unary(UnaryKind::Neg, b.reshape(picked, shapeOf(labels)));
  return reduceLosses(node, b, b.select(b.compare(Predicate::Ge, labels, 0), losses, 0), labels);
}

Result<Outputs> importSoftmaxCrossEntropy(Node &node, Builder &b) {
  NEB_ASSIGN(Value labels, readLabels(node, b));
  Value scores = node.input(0);
  Value losses = b.create<CrossEntropyOp>(typeOf(scores).clone(shapeOf(labels)),
                                          moveAxis(b, scores, 1, rankOf(scores) - 1), labels);
  NEB_ASSIGN(Value loss, reduceLosses(node, b, losses, labels));
  if (!node.wantsOutput(1))
    return loss;
  return Values{loss, logSoftmax(b, scores, 1)};
}

constexpr Operator kOperators[] = {
    {"NegativeLogLikelihoodLoss", 12, "Fi?F", importNegativeLogLikelihood},
    {"SoftmaxCrossEntropyLoss", 12, "Fi?F", importSoftmaxCrossEntropy},
};

} // namespace

llvm::ArrayRef<Operator> lossOperators() { return kOperators; }

} // namespace neb::onnx_import
