// Random draws. They follow from the row keys, as dropout's masks do, so a run repeats.
#include "frontends/onnx/operators/Common.h"

namespace neb::onnx_import {
namespace {

Result<Outputs> importRandomUniformLike(Node &node, Builder &b) {
  NEB_ASSIGN(mlir::Type type, node.typeAttribute("dtype"));
  if (!(type ? type : elementTypeOf(node.input(0))).isF32())
    return badInput("a result of integers is not supported; set the attribute dtype to a float");
  double low = node.floatAttribute("low").value_or(0);
  double high = node.floatAttribute("high").value_or(1);
  return b.add(b.mul(node.drawUniform(b, shapeOf(node.input(0))), high - low), low);
}

Result<Outputs> importBernoulli(Node &node, Builder &b) {
  Value probabilities = node.input(0);
  NEB_ASSIGN(mlir::Type type, node.typeAttribute("dtype"));
  Value draws = node.drawUniform(b, shapeOf(probabilities));
  return b.convert(b.compare(Predicate::Lt, draws, probabilities),
                   type ? type : elementTypeOf(probabilities));
}

/// The largest of the logits plus Gumbel noise is a sample of their softmax.
Result<Outputs> importMultinomial(Node &node, Builder &b) {
  Value logits = node.input(0);
  NEB_TRY(checkRank(logits, 2, 2));
  NEB_ASSIGN(mlir::Type type, node.typeAttribute("dtype"));
  if (type && !type.isInteger(32) && !type.isInteger(64))
    return badInput("the attribute dtype must be int32 or int64");
  Shape shape = {shapeOf(logits)[0], node.intAttribute("sample_size").value_or(1),
                 shapeOf(logits)[1]};
  NEB_TRY(checkShape(shape));
  if (shape.back() == 0)
    return badInput("there is no class to draw");
  Value waits = b.unary(UnaryKind::Neg, b.unary(UnaryKind::Log, node.drawUniform(b, shape)));
  Value scores = b.sub(b.unsqueeze(logits, 1), b.unary(UnaryKind::Log, waits));
  Value classes = b.reshape(b.argmax(scores, 2), Sizes(shape).drop_back());
  return b.convert(classes, type ? type : b.ops.getI32Type());
}

constexpr Operator kOperators[] = {
    {"Bernoulli", 15, "f", importBernoulli},
    {"Multinomial", 7, "f", importMultinomial},
    {"RandomUniformLike", 1, "t", importRandomUniformLike},
};

} // namespace

llvm::ArrayRef<Operator> randomOperators() { return kOperators; }

} // namespace neb::onnx_import
