#include "backends/onnx/Translator.h"

using namespace mlir;

namespace neb::onnx_export {

bool isTranslatedWhole(Operation *op) { return isa<SoftmaxOp, LayerNormOp>(op); }

bool Translator::translate(Operation *op) {
  context = op->getContext();
  Value result = op->getResult(0);
  Type element = elementTypeOf(result);
  // Runtimes differ on tensors without elements, and a constant is plain to all.
  if (sizeOf(result) == 0) {
    bind(result, graph.constant(DenseElementsAttr::get(typeOf(result), ArrayRef<Attribute>())));
    return true;
  }
  return llvm::TypeSwitch<Operation *, bool>(op)
      .Case<ConstantOp, IotaOp, UnaryOp, BinaryOp, CompareOp, SelectOp, ConvertOp, ReshapeOp,
            TransposeOp, BroadcastOp, SliceOp, PadOp, ConcatOp, GatherOp, ScatterOp, ReduceOp,
            CumsumOp, MatmulOp, SoftmaxOp, LayerNormOp>([&](auto known) {
        bind(result, graph.cast(emit(known), element));
        return true;
      })
      .Default(false);
}

Tensor Translator::whole(Value value) {
  const Tensor &tensor = tensors.at(value);
  context = value.getContext();
  if (tensor.shape == shapeOf(value))
    return tensor;
  // Expand does not take every type.
  return graph.cast(wholeOperand(value), tensor.element);
}

Tensor Translator::operand(Value value) {
  const Tensor &tensor = tensors.at(value);
  if (tensor.element.getIntOrFloatBitWidth() >= 32)
    return tensor;
  return graph.cast(tensor, isFloat(value) ? Type(Float32Type::get(context))
                                           : IntegerType::get(context, 32));
}

Tensor Translator::apply(StringRef op, ArrayRef<Tensor> operands,
                         ArrayRef<NodeAttribute> attributes) {
  Shape shape;
  for (const Tensor &each : operands)
    shape = *broadcastShapes(shape, each.shape);
  return graph.node(op, operands, operands.back().element, shape, attributes);
}

Tensor Translator::test(StringRef op, const Tensor &lhs, const Tensor &rhs) {
  return graph.node(op, {lhs, rhs}, IntegerType::get(context, 1),
                    *broadcastShapes(lhs.shape, rhs.shape));
}

Tensor Translator::number(const Tensor &like, double value) {
  if (!like.element.isFloat())
    return integer(like.element, static_cast<int64_t>(value));
  return graph.constant(DenseElementsAttr::get(RankedTensorType::get({}, like.element),
                                               FloatAttr::get(like.element, value)));
}

Tensor Translator::integer(Type element, int64_t value) {
  return graph.constant(
      DenseElementsAttr::get(RankedTensorType::get({}, element), IntegerAttr::get(element, value)));
}

Tensor Translator::list(Sizes values) {
  return graph.constant(mlir::Builder(context).getI64TensorAttr(values));
}

Tensor Translator::expand(const Tensor &input, Sizes shape) {
  if (input.shape == shape)
    return input;
  return graph.node("Expand", {input, list(shape)}, input.element, shape);
}

Tensor Translator::reshape(const Tensor &input, Sizes shape) {
  if (input.shape == shape)
    return input;
  return graph.node("Reshape", {input, list(shape)}, input.element, shape);
}

Tensor Translator::transpose(const Tensor &input, Sizes permutation) {
  auto shape = llvm::map_to_vector(permutation, [&](int64_t axis) { return input.shape[axis]; });
  return graph.node("Transpose", input, input.element, shape, {{"perm", permutation}});
}

Tensor Translator::pad(const Tensor &input, Sizes starts, Sizes shape) {
  if (input.shape == shape)
    return input;
  Shape margins(starts);
  for (auto [start, size, padded] : llvm::zip_equal(starts, input.shape, shape))
    margins.push_back(padded - size - start);
  return graph.node("Pad", {input, list(margins)}, input.element, shape);
}

Tensor Translator::emit(ConstantOp op) {
  DenseElementsAttr elements = op.getValue();
  if (elements.isSplat())
    elements = elements.resizeSplat(typeOf(op).clone(Sizes()));
  return graph.constant(elements);
}

Tensor Translator::emit(IotaOp op) {
  Shape shape(rankOf(op), 1);
  int64_t size = shape[op.getAxis()] = shapeOf(op)[op.getAxis()];
  return reshape(list(llvm::to_vector(llvm::seq(size))), shape);
}

Tensor Translator::emit(ReshapeOp op) { return reshape(whole(op.getInput()), shapeOf(op)); }

Tensor Translator::emit(TransposeOp op) {
  return transpose(whole(op.getInput()), op.getPermutation());
}

Tensor Translator::emit(BroadcastOp op) { return tensors.at(op.getInput()); }

Tensor Translator::emit(SliceOp op) {
  Shape ends;
  for (auto [start, step, size] : llvm::zip_equal(op.getStarts(), op.getSteps(), shapeOf(op)))
    ends.push_back(start + (size - 1) * step + 1);
  Tensor axes = list(llvm::to_vector(llvm::seq(rankOf(op))));
  return graph.node(
      "Slice", {whole(op.getInput()), list(op.getStarts()), list(ends), axes, list(op.getSteps())},
      elementTypeOf(op), shapeOf(op));
}

Tensor Translator::emit(PadOp op) {
  Tensor spread = wholeOperand(op.getInput());
  if (sizeOf(op.getInput()) == 0)
    return number(spread, 0);
  // ONNX pads only the edges. The gaps of a step are gathered from one zero past the end.
  for (auto [axis, step] : llvm::enumerate(op.getSteps())) {
    int64_t size = spread.shape[axis];
    if (step == 1 || size == 1)
      continue;
    Shape shape = spread.shape, sources;
    ++shape[axis];
    Tensor withZero = pad(spread, Shape(shape.size(), 0), shape);
    shape[axis] = (size - 1) * step + 1;
    for (int64_t position = 0; position < shape[axis]; ++position)
      sources.push_back(position % step == 0 ? position / step : size);
    spread = graph.node("Gather", {withZero, list(sources)}, spread.element, shape,
                        {{"axis", static_cast<int64_t>(axis)}});
  }
  return pad(spread, op.getStarts(), shapeOf(op));
}

Tensor Translator::emit(ConcatOp op) {
  auto parts = llvm::map_to_vector<2>(op.getInputs(), [&](Value part) { return whole(part); });
  return graph.node("Concat", parts, elementTypeOf(op), shapeOf(op), {{"axis", op.getAxis()}});
}

Tensor Translator::boundedIndices(Value indices, int64_t size) {
  Tensor given = graph.cast(whole(indices), IntegerType::get(context, 64));
  // What is still negative counts from the end, in ONNX too.
  return apply("Clip", {given, integer(given.element, -size), integer(given.element, size - 1)});
}

Tensor Translator::emit(GatherOp op) {
  Tensor indices = boundedIndices(op.getIndices(), shapeOf(op.getInput())[op.getAxis()]);
  return graph.node("Gather", {whole(op.getInput()), indices}, elementTypeOf(op), shapeOf(op),
                    {{"axis", op.getAxis()}});
}

// ScatterND would need fewer indices, but ONNX Runtime lets its threads race for a repeated one.
Tensor Translator::emit(ScatterOp op) {
  Tensor input = wholeOperand(op.getInput());
  if (sizeOf(op.getUpdates()) == 0)
    return input;
  Shape shape(shapeOf(op)), alongAxis(shape.size(), 1);
  Tensor indices = boundedIndices(op.getIndices(), shape[op.getAxis()]);
  shape[op.getAxis()] = alongAxis[op.getAxis()] = sizeOf(op.getIndices());
  indices = expand(reshape(indices, alongAxis), shape);
  Tensor updates = reshape(wholeOperand(op.getUpdates()), shape);
  auto scatter = [&](const Tensor &into, const Tensor &values, std::string_view reduction) {
    return graph.node("ScatterElements", {into, indices, values}, input.element, input.shape,
                      {{"axis", op.getAxis()}, {"reduction", reduction}});
  };

  ScatterKind kind = op.getKind();
  Tensor result =
      scatter(input, updates, kind == ScatterKind::Replace ? "none" : stringifyEnum(kind));
  if (!isFloat(op) || (kind != ScatterKind::Max && kind != ScatterKind::Min))
    return result;
  return apply("Add", {result, scatter(onlyNaN(input), onlyNaN(updates), "add")});
}

} // namespace neb::onnx_export
