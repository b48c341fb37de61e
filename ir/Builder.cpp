#include "ir/Builder.h"

#include "ir/Verify.h"

using namespace mlir;

namespace neb {
namespace {

int64_t fromStart(int64_t axis, int64_t rank) { return axis < 0 ? axis + rank : axis; }

Shape withLeadingOnes(ArrayRef<int64_t> shape, size_t rank) {
  Shape padded(rank - shape.size(), 1);
  llvm::append_range(padded, shape);
  return padded;
}

template <typename Op>
Value createWindow(Builder &b, Value input, ArrayRef<int64_t> starts, ArrayRef<int64_t> shape,
                   ArrayRef<int64_t> steps) {
  if (shapeOf(input) == shape)
    return input;
  return b.create<Op>(typeOf(input).clone(shape), input, starts,
                      steps.empty() ? Shape(shape.size(), 1) : Shape(steps));
}

} // namespace

Value Builder::constant(DenseElementsAttr elements) {
  return create<ConstantOp>(cast<DenseIntOrFPElementsAttr>(elements));
}

Value Builder::splat(Sizes shape, Type element, double number) {
  Attribute scalar;
  if (element.isFloat())
    scalar = ops.getFloatAttr(element, number);
  else
    scalar = ops.getIntegerAttr(
        element, APInt(64, static_cast<int64_t>(number)).trunc(element.getIntOrFloatBitWidth()));
  return constant(DenseElementsAttr::get(RankedTensorType::get(shape, element), scalar));
}

Value Builder::splatLike(Value like, double number) {
  return splat(shapeOf(like), elementTypeOf(like), number);
}

Value Builder::iota(Sizes shape, Type element, int64_t axis) {
  return create<IotaOp>(RankedTensorType::get(shape, element), fromStart(axis, shape.size()));
}

std::pair<Value, Value> Builder::align(Operand lhs, Operand rhs, Sizes atLeast) {
  Shape shape(atLeast);
  for (Value tensor : {lhs.tensor, rhs.tensor})
    if (tensor)
      shape = broadcastShapes(shape, shapeOf(tensor)).value();
  Type element = elementTypeOf(lhs.tensor ? lhs.tensor : rhs.tensor);
  auto expand = [&](Operand operand) {
    return operand.tensor ? broadcast(operand.tensor, shape)
                          : splat(shape, element, operand.number);
  };
  return {expand(lhs), expand(rhs)};
}

Value Builder::unary(UnaryKind kind, Value input) { return create<UnaryOp>(kind, input); }

Value Builder::binary(BinaryKind kind, Operand lhs, Operand rhs) {
  auto [left, right] = align(lhs, rhs);
  return create<BinaryOp>(kind, left, right);
}

Value Builder::compare(Predicate predicate, Operand lhs, Operand rhs) {
  auto [left, right] = align(lhs, rhs);
  return create<CompareOp>(predicate, left, right);
}

Value Builder::select(Value condition, Operand onTrue, Operand onFalse) {
  auto [first, second] = align(onTrue, onFalse, shapeOf(condition));
  return create<SelectOp>(broadcast(condition, shapeOf(first)), first, second);
}

Value Builder::convert(Value input, Type element) {
  if (elementTypeOf(input) == element)
    return input;
  return create<ConvertOp>(typeOf(input).clone(element), input);
}

Value Builder::reshape(Value input, Sizes shape) {
  if (auto earlier = input.getDefiningOp<ReshapeOp>())
    input = earlier.getInput();
  if (shapeOf(input) == shape)
    return input;
  return create<ReshapeOp>(typeOf(input).clone(shape), input);
}

Value Builder::unsqueeze(Value input, int64_t axis) {
  Shape shape(shapeOf(input));
  shape.insert(shape.begin() + fromStart(axis, shape.size() + 1), 1);
  return reshape(input, shape);
}

Value Builder::transpose(Value input, Sizes permutation) {
  if (llvm::is_sorted(permutation))
    return input;
  auto shape = llvm::map_to_vector(permutation, [&](int64_t axis) { return shapeOf(input)[axis]; });
  return create<TransposeOp>(typeOf(input).clone(shape), input, permutation);
}

Value Builder::broadcast(Value input, Sizes shape) {
  if (shapeOf(input).size() != shape.size())
    input = reshape(input, withLeadingOnes(shapeOf(input), shape.size()));
  if (shapeOf(input) == shape)
    return input;
  return create<BroadcastOp>(typeOf(input).clone(shape), input);
}

Value Builder::slice(Value input, Sizes starts, Sizes shape, Sizes steps) {
  return createWindow<SliceOp>(*this, input, starts, shape, steps);
}

Value Builder::sliceAxis(Value input, int64_t axis, int64_t start, int64_t size) {
  Shape starts(rankOf(input), 0), shape(shapeOf(input));
  axis = fromStart(axis, shape.size());
  starts[axis] = start;
  shape[axis] = size;
  return slice(input, starts, shape);
}

Value Builder::pad(Value input, Sizes starts, Sizes shape, Sizes steps) {
  return createWindow<PadOp>(*this, input, starts, shape, steps);
}

Value Builder::concat(ValueRange inputs, int64_t axis) {
  if (inputs.size() == 1)
    return inputs.front();
  Shape shape(shapeOf(inputs.front()));
  axis = fromStart(axis, shape.size());
  for (Value input : inputs.drop_front())
    shape[axis] += shapeOf(input)[axis];
  return create<ConcatOp>(typeOf(inputs.front()).clone(shape), inputs, axis);
}

Value Builder::gather(Value input, Value indices, int64_t axis) {
  axis = fromStart(axis, rankOf(input));
  Shape shape = gatherShape(shapeOf(input), shapeOf(indices), axis);
  return create<GatherOp>(typeOf(input).clone(shape), input, indices, axis, IntegerAttr());
}

Value Builder::scatter(ScatterKind kind, Value input, Value indices, Value updates, int64_t axis) {
  return create<ScatterOp>(input.getType(), kind, input, indices, updates,
                           fromStart(axis, rankOf(input)));
}

Value Builder::reduce(ReduceKind kind, Value input, Sizes axes) {
  Shape reduced;
  for (auto [axis, size] : llvm::enumerate(shapeOf(input)))
    if (size != 1 && llvm::any_of(axes, [&](int64_t named) {
          return fromStart(named, rankOf(input)) == static_cast<int64_t>(axis);
        }))
      reduced.push_back(axis);
  if (reduced.empty())
    return input;
  return create<ReduceOp>(typeOf(input).clone(reduceShape(shapeOf(input), reduced)), kind, input,
                          reduced);
}

Value Builder::mean(Value input, Sizes axes) {
  Value total = sum(input, axes);
  double count = static_cast<double>(sizeOf(input)) / std::max<int64_t>(sizeOf(total), 1);
  return div(total, count);
}

Value Builder::sumTo(Value input, Sizes shape) {
  Shape axes;
  for (auto [axis, size] : llvm::enumerate(withLeadingOnes(shape, rankOf(input))))
    if (size == 1)
      axes.push_back(axis);
  return reshape(sum(input, axes), shape);
}

Value Builder::argmax(Value input, int64_t axis) {
  axis = fromStart(axis, rankOf(input));
  return create<ArgmaxOp>(
      RankedTensorType::get(reduceShape(shapeOf(input), axis), ops.getI64Type()), input, axis);
}

Value Builder::matmul(Value lhs, Value rhs, bool transposeLhs, bool transposeRhs) {
  Shape shape = matmulShape(shapeOf(lhs), shapeOf(rhs), transposeLhs, transposeRhs).value();
  return create<MatmulOp>(RankedTensorType::get(shape, productTypeOf(lhs)), lhs, rhs, transposeLhs,
                          transposeRhs);
}

Value Builder::routedMatmul(Value lhs, Value rhs, Value choices, bool transposeRhs) {
  Shape shape = {shapeOf(lhs)[0], shapeOf(rhs)[transposeRhs ? 1 : 2]};
  return create<RoutedMatmulOp>(RankedTensorType::get(shape, productTypeOf(lhs)), lhs, rhs, choices,
                                transposeRhs);
}

Value Builder::read(VariableOp variable) {
  return create<ReadOp>(variable.getType(), variable.getSymName());
}

Value getBatchInput(GraphOp graph, StringRef name) {
  if (InputOp input = graph.findInput(name))
    return input;
  auto ops = OpBuilder::atBlockBegin(graph.getBody());
  Type element = name == StringRef(kRowWeightsInput) ? Type(ops.getF32Type()) : ops.getI32Type();
  auto type = RankedTensorType::get({static_cast<int64_t>(graph.getRows())}, element);
  return InputOp::create(ops, graph.getLoc(), type, InputRole::Batch, name);
}

} // namespace neb
