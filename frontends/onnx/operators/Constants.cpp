// Operators that make a tensor from attributes and sizes.
#include "frontends/onnx/operators/Common.h"

using namespace mlir;

namespace neb::onnx_import {
namespace {

Result<Outputs> importConstant(Node &node, Builder &b) {
  NEB_ASSIGN(DenseElementsAttr tensor, node.tensorAttribute("value"));
  if (tensor)
    return b.constant(tensor);
  if (auto value = node.intAttribute("value_int"))
    return b.reshape(integerConstant(b, *value), {});
  if (auto values = node.intsAttribute("value_ints"))
    return integerConstant(b, *values);
  if (auto value = node.floatAttribute("value_float"))
    return b.splat({}, b.ops.getF32Type(), *value);
  if (auto values = node.floatsAttribute("value_floats"))
    return b.constant(DenseElementsAttr::get(
        RankedTensorType::get({std::ssize(*values)}, b.ops.getF32Type()), ArrayRef(*values)));
  return badInput("sparse and string constants are not supported");
}

Result<Outputs> importConstantOfShape(Node &node, Builder &b) {
  NEB_ASSIGN(Shape shape, node.integers(0));
  NEB_TRY(checkShape(shape));
  NEB_ASSIGN(DenseElementsAttr value, node.tensorAttribute("value"));
  if (!value)
    return b.splat(shape, b.ops.getF32Type(), 0);
  if (value.size() != 1)
    return badInput("the attribute value must hold one element, not {}", value.size());
  return b.constant(value.resizeSplat(value.getType().clone(shape)));
}

Result<Outputs> importRange(Node &node, Builder &b) {
  node.ignoreAttribute("stash_type");
  NEB_ASSIGN(double start, node.number(0));
  NEB_ASSIGN(double limit, node.number(1));
  NEB_ASSIGN(double step, node.number(2));
  double count = std::ceil((limit - start) / step);
  if (step == 0 || !(count < 0x1p40))
    return badInput("the range from {} to {} by {} has no end", start, limit, step);
  Value index = b.iota(std::max(count, 0.0), elementTypeOf(node.input(0)), 0);
  Value offset = b.mul(index, b.reshape(node.input(2), {}));
  return b.add(offset, b.reshape(node.input(0), {}));
}

/// Each element's column minus its row, in the last two axes.
Value diagonalIndex(Builder &b, Sizes shape) {
  Value column = indicesAlong(b, shape.take_back(2), 1);
  return b.sub(column, indicesAlong(b, shape.take_back(2), 0));
}

Result<Outputs> importEyeLike(Node &node, Builder &b) {
  Value like = node.input(0);
  NEB_TRY(checkRank(like, 2, 2));
  NEB_ASSIGN(Type type, node.typeAttribute("dtype"));
  Value diagonal = integerConstant(b, node.intAttribute("k").value_or(0));
  return b.convert(b.compare(Predicate::Eq, diagonalIndex(b, shapeOf(like)), diagonal),
                   type ? type : elementTypeOf(like));
}

Result<Outputs> importTrilu(Node &node, Builder &b) {
  Value input = node.input(0);
  NEB_TRY(checkRank(input, 2));
  Value diagonal = node.input(1) ? node.input(1) : integerConstant(b, 0);
  NEB_TRY(checkBroadcastsTo(diagonal, 1));
  Value index = diagonalIndex(b, shapeOf(input));
  Predicate keeps = node.flag("upper", true) ? Predicate::Ge : Predicate::Le;
  return b.select(b.compare(keeps, index, b.convert(diagonal, b.ops.getI64Type())), input, 0);
}

Result<Outputs> importOneHot(Node &node, Builder &b) {
  Value indices = b.convert(node.input(0), b.ops.getI64Type()), values = node.input(2);
  NEB_ASSIGN(int64_t axis,
             resolveAxis(node.intAttribute("axis").value_or(-1), rankOf(indices) + 1));
  NEB_ASSIGN(double depth, node.number(1));
  if (!(depth >= 1 && depth < 0x1p40) || shapeOf(values) != Sizes(2))
    return badInput("it needs a positive depth and two values");
  Shape shape(shapeOf(indices));
  shape.insert(shape.begin() + axis, depth);
  NEB_TRY(checkShape(shape));
  Value fromEnd = b.add(indices, std::trunc(depth));
  indices = b.unsqueeze(b.select(b.compare(Predicate::Lt, indices, 0), fromEnd, indices), axis);
  Value isHot = b.compare(Predicate::Eq, indices, indicesAlong(b, shape, axis));
  Value cold = b.sliceAxis(values, 0, 0, 1);
  return b.select(isHot, b.sliceAxis(values, 0, 1, 1), cold);
}

/// Older exporters write `arange` as the non-zero positions of a tensor of ones.
Result<Outputs> importNonZero(Node &node, Builder &b) {
  NEB_ASSIGN(const Tensor *input, node.constant(0));
  Shape positions, coordinates;
  for (int64_t position = 0; position < input->size(); ++position)
    if (input->number(position) != 0)
      positions.push_back(position);
  for (auto [axis, size] : llvm::enumerate(input->shape()))
    for (int64_t position : positions)
      coordinates.push_back(position / product(input->shape().drop_front(axis + 1)) % size);
  return b.reshape(integerConstant(b, coordinates), {rankOf(node.input(0)), std::ssize(positions)});
}

constexpr Operator kOperators[] = {
    {"Constant", 1, "", importConstant, "No sparse or string values"},
    {"ConstantOfShape", 9, "i", importConstantOfShape, "Constant shape"},
    {"EyeLike", 9, "t", importEyeLike},
    {"NonZero", 9, "t", importNonZero, "Constant input"},
    {"OneHot", 11, "nnt", importOneHot, "Constant `depth`"},
    {"Range", 11, "NNN", importRange, "Constant inputs"},
    {"Trilu", 14, "t?i", importTrilu},
};

} // namespace

llvm::ArrayRef<Operator> constantOperators() { return kOperators; }

} // namespace neb::onnx_import
