#include "backends/fusion/Lowering.h"

#include "ir/Attention.h"
#include "ir/Decompose.h"
#include "ir/Widening.h"

#include <llvm/ADT/TypeSwitch.h>
#include <mlir/IR/OperationSupport.h>

#include <numeric>

namespace neb::fusion {

static bool isEmpty(mlir::Value value) { return sizeOf(value) == 0; }

static bool isCall(mlir::Operation *op) {
  return llvm::isa<MatmulOp, RoutedMatmulOp, RoutedOuterOp, AttentionOp, AttentionGradOp, ScatterOp,
                   CumsumOp, MatrixScanOp, SvdOp>(op);
}

/// Gives each reader its own copy of an activation of a rounded value, so that no kernel stores it
/// in f32 for another.
static void repeatActivations(mlir::Block &body) {
  for (mlir::Operation *op : llvm::to_vector(llvm::make_pointer_range(body)))
    if (llvm::isa<GeluOp, SiluOp>(op) && op->getOperand(0).getDefiningOp<ConvertOp>())
      for (mlir::OpOperand &use : llvm::make_early_inc_range(op->getUses()))
        if (!op->hasOneUse())
          use.set(mlir::OpBuilder(use.getOwner()).clone(*op)->getResult(0));
}

void Lowering::lowerStage(StageOp stage) {
  mlir::Block &body = *stage.getBody();
  for (mlir::BlockArgument argument : body.getArguments())
    tensors[argument] = graph.input({Space::Argument, argument.getArgNumber()},
                                    elementTypeOf(argument), shapeOf(argument));

  for (AttentionGradOp gradient : body.getOps<AttentionGradOp>())
    if (!gradient.getLogSumExp()) {
      mlir::OpBuilder ops(gradient);
      Builder b(ops, gradient.getLoc());
      shareSoftmax(b, buildAttention(b, gradient), gradient);
    }

  if (!abilities.roundsResults)
    llvm::for_each(llvm::to_vector(llvm::make_pointer_range(body)), spellOutRounding);
  repeatActivations(body);

  graph.origin = "copy";
  llvm::SmallVector<mlir::Operation *> ops, stores;
  for (mlir::Operation &op : body.without_terminator()) {
    bool isStore = llvm::isa<WriteOp, AccumulateOp>(op);
    (isStore ? stores : ops).push_back(&op);
    mlir::FlatSymbolRefAttr name = accessedVariable(&op);
    if (!name)
      continue;
    mlir::Value value = isStore ? op.getOperand(0) : op.getResult(0);
    Place place = {Space::Variable, variables.size()};
    if (!variables.contains(name))
      variables[name] = graph.input(place, elementTypeOf(value), shapeOf(value)).node;
    if (isStore)
      snapshots[variables[name]] =
          graph.copy({variables[name], Layout::dense(shapeOf(value))}).node;
  }

  for (mlir::Operation *op : ops) {
    graph.origin = op->getName().stripDialect();
    lowerOp(op);
  }
  for (auto [index, value] : llvm::enumerate(body.getTerminator()->getOperands()))
    yield(value, index);
  // Stores come last, so that every reader of a variable's old value precedes them.
  for (mlir::Operation *op : stores) {
    if (isEmpty(op->getOperand(0)))
      continue;
    graph.origin = op->getName().stripDialect();
    NodeId &variable = variables[accessedVariable(op)];
    if (llvm::isa<WriteOp>(op))
      write(variable, op->getOperand(0));
    else
      accumulate(variable, op->getOperand(0));
    graph[variable].isOutput = true;
  }
}

/// Cross-entropy, or the softmax in its gradient.
bool Lowering::takesPartInLoss(mlir::Operation *op) {
  if (llvm::isa<CrossEntropyOp>(op) &&
      std::exchange(logits, op->getOperand(0)) != op->getOperand(0))
    lossParts.clear();
  return llvm::isa<CrossEntropyOp, SoftmaxOp>(op) && op->getOperand(0) == logits;
}

/// The two start alike, and so find the largest logit and the sum of powers once.
bool Lowering::reuseLossPart(mlir::Operation *part) {
  using Equivalence = mlir::OperationEquivalence;
  for (mlir::Operation *earlier : lossParts)
    if (Equivalence::isEquivalentTo(earlier, part, Equivalence::exactValueMatch, nullptr,
                                    Equivalence::IgnoreLocations)) {
      part->replaceAllUsesWith(earlier);
      return true;
    }
  lossParts.push_back(part);
  return false;
}

void Lowering::lowerOp(mlir::Operation *op) {
  bool hasEmpty = llvm::any_of(op->getOperands(), isEmpty) || isEmpty(op->getResult(0));
  if (isWidenedInProducts(op)) {
    tensors[op->getResult(0)] = (*this)[op->getOperand(0)];
    return;
  }
  // Each reader widens for itself, or one in another kernel would have the f32 stored for it.
  for (mlir::Value operand : op->getOperands())
    if (Tensor &tensor = tensors[operand]; graph.widens(tensor.node) && !isCall(op)) {
      tensor.node = graph.add(graph[tensor.node]).node;
      graph[tensor.node].origin = "convert";
    }
  if (isCall(op) && !hasEmpty)
    return lowerCall(op);
  if (auto rotaryOp = llvm::dyn_cast<RotaryOp>(op); rotaryOp && !hasEmpty) {
    tensors[rotaryOp] = rotary(rotaryOp);
    return;
  }
  // The parts of a composite take its place in the block, and keep its name as their origin.
  mlir::Operation *previous = op->getPrevNode(), *next = op->getNextNode();
  bool sharesParts = takesPartInLoss(op);
  if (decompose(op)) {
    mlir::Operation *part = previous ? previous->getNextNode() : &next->getBlock()->front();
    while (part != next)
      if (mlir::Operation *own = std::exchange(part, part->getNextNode());
          !sharesParts || !reuseLossPart(own))
        lowerOp(own);
    return;
  }
  Tensor result = hasEmpty ? lowerEmptyOperands(op) : lowerPrimitive(op);
  tensors[op->getResult(0)] = result;
  // Only an `svd` of nothing gets here with several results.
  for (mlir::Value other : op->getResults().drop_front())
    tensors[other] = graph.splat(elementTypeOf(other), 0, shapeOf(other));
}

Tensor Lowering::lowerPrimitive(mlir::Operation *operation) {
  Sizes shape = shapeOf(operation->getResult(0));
  mlir::Type type = elementTypeOf(operation->getResult(0));
  Tensor input = operation->getNumOperands() ? (*this)[operation->getOperand(0)] : Tensor();
  auto view = [&](const Layout &layout) { return Tensor{input.node, layout}; };
  return llvm::TypeSwitch<mlir::Operation *, Tensor>(operation)
      .Case(
          [&](ReadOp op) { return Tensor{variables[op.getVariableAttr()], Layout::dense(shape)}; })
      .Case([&](ConstantOp op) { return constant(op.getValue()); })
      .Case([&](IotaOp op) { return graph.iota(type, shape, op.getAxis()); })
      .Case([&](UnaryOp op) { return map(op.getKind(), op); })
      .Case([&](BinaryOp op) {
        if (op.getKind() == BinaryKind::Add)
          if (std::optional<Tensor> sum = sumInCall(op))
            return *sum;
        return op.getKind() == BinaryKind::Pow ? power(op) : map(op.getKind(), op);
      })
      .Case([&](CompareOp op) { return map(op.getPredicate(), op); })
      .Case([&](SelectOp op) { return map(Movement::Select, op); })
      .Case([&](ConvertOp op) { return graph.typeOf(input) == type ? input : convert(op); })
      .Case([&](ReshapeOp) { return graph.reshape(input, shape); })
      .Case([&](TransposeOp op) { return view(input.layout.permuted(op.getPermutation())); })
      .Case([&](BroadcastOp) { return resized(input, shape); })
      .Case([&](SliceOp op) {
        return view(input.layout.sliced(op.getStarts(), op.getSteps(), shape));
      })
      .Case([&](PadOp op) { return pad(op); })
      .Case([&](ConcatOp op) { return concat(op); })
      .Case([&](GatherOp op) { return gather(op); })
      .Case([&](ReduceOp op) { return reduce(op.getKind(), input, Shape(op.getAxes())); })
      .DefaultUnreachable("an op of a stage is a primitive, a composite or a call");
}

/// An op with no elements in an operand or in its result. Nodes are never empty.
Tensor Lowering::lowerEmptyOperands(mlir::Operation *op) {
  mlir::Value result = op->getResult(0);
  if (!isEmpty(result)) {
    if (auto concatOp = llvm::dyn_cast<ConcatOp>(op))
      return concat(concatOp);
    if (llvm::isa<ScatterOp>(op))
      return (*this)[op->getOperand(0)];
    if (auto reduceOp = llvm::dyn_cast<ReduceOp>(op))
      return graph.splat(identityOf(reduceOp.getKind(), elementTypeOf(result)), shapeOf(result));
  }
  return graph.splat(elementTypeOf(result), 0, shapeOf(result));
}

Tensor Lowering::constant(mlir::DenseElementsAttr elements) {
  Sizes shape = elements.getType().getShape();
  if (elements.isSplat())
    return graph.splat(llvm::cast<mlir::TypedAttr>(elements.getSplatValue<mlir::Attribute>()),
                       shape);
  return graph.input(constants.add(elements), elements.getElementType(), shape);
}

/// Along an axis on which every operand only repeats, the result is computed once and repeated.
Tensor Lowering::map(Function function, mlir::Operation *op) {
  Sizes shape = shapeOf(op->getResult(0));
  Shape varying(shape.size(), 1);
  for (mlir::Value operand : op->getOperands())
    for (auto [axis, stride] : llvm::enumerate(tensors.at(operand).layout.strides))
      if (stride != 0)
        varying[axis] = shape[axis];
  auto operands = llvm::map_to_vector(
      op->getOperands(), [&](mlir::Value operand) { return resized((*this)[operand], varying); });
  return resized(graph.map(function, operands, elementTypeOf(op->getResult(0))), shape);
}

/// A rounding is done by the call or the kernel that computes the value, in that one's own order.
Tensor Lowering::convert(ConvertOp op) {
  if (std::optional<Tensor> rounded = roundInCall(op))
    return *rounded;
  Tensor input = (*this)[op.getInput()];
  if (!isRounding(op) || graph[input.node].kind != NodeKind::Map || !graph.isWhole(input))
    return map(Movement::Convert, op);
  Tensor own = {input.node, Layout::dense(graph[input.node].shape)};
  return {graph.map(Movement::Convert, {own}, elementTypeOf(op)).node, input.layout};
}

/// Exporters write squares and cubes as powers, which would each be a call of the C library.
Tensor Lowering::power(BinaryOp op) {
  Tensor base = (*this)[op.getLhs()];
  if (auto exponent =
          llvm::dyn_cast_if_present<mlir::FloatAttr>(graph[(*this)[op.getRhs()].node].splat)) {
    double count = exponent.getValueAsDouble();
    if (count == 2 || count == 3) {
      Tensor result = base;
      for (int factors = 1; factors < count; ++factors)
        result = graph.map(BinaryKind::Mul, {result, base});
      return result;
    }
  }
  return map(BinaryKind::Pow, op);
}

/// The same elements, computed in the view's own order if that takes only a widening or a bias.
/// They can then join their reader's kernel, however it walks them.
Tensor Lowering::computedAgain(const Tensor &view) {
  Node node = graph[view.node];
  auto repeats = [&](const Tensor &operand) {
    return product(graph[operand.node].shape) < product(node.shape);
  };
  if (!graph.widens(view.node) &&
      (node.kind != NodeKind::Map || node.function != Function(BinaryKind::Add) ||
       llvm::none_of(node.operands, repeats)))
    return view;
  for (Tensor &operand : node.operands) {
    std::optional<Layout> layout = view.layout.within(operand.layout);
    if (!layout)
      return view;
    operand = computedAgain({operand.node, *layout});
  }
  return graph.map(node.function, node.operands, node.type);
}

/// With the last axis as [2, half], an element's partner is a view that runs backward along the
/// two. So it is one kernel, with no masked read.
Tensor Lowering::rotary(RotaryOp op) {
  Shape shape(shapeOf(op));
  shape.insert(shape.end() - 1, 2);
  shape.back() /= 2;
  int64_t axis = std::ssize(shape) - 2;
  auto halves = [&](mlir::Value value) { return graph.reshape((*this)[value], shape); };
  auto partners = [&](Tensor tensor) {
    tensor.layout.offset += tensor.layout.strides[axis];
    tensor.layout.strides[axis] *= -1;
    return tensor;
  };
  mlir::Type type = elementTypeOf(op);
  float first = op.getTransposed() ? 1 : -1;
  Tensor signs = constant(mlir::DenseElementsAttr::get(mlir::RankedTensorType::get({2, 1}, type),
                                                       llvm::ArrayRef{first, -first}));
  Shape line(shape.size(), 1);
  line[axis] = 2;
  Tensor input = halves(op.getInput()), sin = halves(op.getSin());
  Tensor straight = graph.map(BinaryKind::Mul, {computedAgain(input), halves(op.getCos())});
  Tensor across = graph.map(
      BinaryKind::Mul, {computedAgain(partners(input)), op.getTransposed() ? partners(sin) : sin});
  across = graph.map(BinaryKind::Mul, {across, resized(graph.reshape(signs, line), shape)});
  return graph.reshape(graph.map(BinaryKind::Add, {straight, across}), shapeOf(op));
}

/// `base`, with `piece` in place of its elements from `start` along `axis`.
Tensor Lowering::insert(const Tensor &base, const Tensor &piece, int64_t axis, int64_t start) {
  Sizes shape = base.shape();
  if (piece.shape()[axis] == shape[axis])
    return piece;
  llvm::SmallVector<bool> inside(shape[axis], false);
  std::fill_n(inside.begin() + start, piece.shape()[axis], true);
  Shape line(shape.size(), 1);
  line[axis] = shape[axis];
  Tensor mask = constant(mlir::DenseElementsAttr::get(
      mlir::RankedTensorType::get(line, graph.builder.getI1Type()), inside));

  Tensor source = resized(graph.inMemory(piece), shape);
  source.layout.offset -= start * source.layout.strides[axis];
  return graph.add({.kind = NodeKind::MaskedRead,
                    .type = graph.typeOf(base),
                    .shape = Shape(shape),
                    .operands = {source, resized(mask, shape), base}});
}

Tensor Lowering::pad(PadOp op) {
  Tensor result = (*this)[op.getInput()];
  mlir::Type type = graph.typeOf(result);
  for (int64_t axis = 0; axis < result.layout.rank(); ++axis) {
    Shape shape = result.layout.shape;
    if (int64_t step = op.getSteps()[axis]; step > 1 && shape[axis] > 1) {
      // Puts zeros after each element along a new axis, merges that, and drops the last zeros.
      Shape split = shape;
      split.insert(split.begin() + axis + 1, 1);
      Tensor elements = graph.reshape(result, split);
      split[axis + 1] = step;
      shape[axis] *= step;
      result = graph.reshape(insert(graph.splat(type, 0, split), elements, axis + 1, 0), shape);
      result.layout.shape[axis] -= step - 1;
    }
    shape[axis] = shapeOf(op)[axis];
    result = insert(graph.splat(type, 0, shape), result, axis, op.getStarts()[axis]);
  }
  return result;
}

Tensor Lowering::concat(ConcatOp op) {
  Tensor result = graph.splat(elementTypeOf(op), 0, shapeOf(op));
  int64_t start = 0;
  for (mlir::Value piece : op.getInputs()) {
    if (!isEmpty(piece))
      result = insert(result, (*this)[piece], op.getAxis(), start);
    start += shapeOf(piece)[op.getAxis()];
  }
  return result;
}

/// The indices as i64 within an axis of that size.
Tensor Lowering::boundedIndices(mlir::Value indices, int64_t size) {
  Tensor given = graph.map(Movement::Convert, {(*this)[indices]}, graph.builder.getI64Type());
  Tensor counted = graph.map(Movement::Select, {graph.map(Predicate::Lt, given, 0),
                                                graph.map(BinaryKind::Add, given, size), given});
  return graph.map(BinaryKind::Min, graph.map(BinaryKind::Max, counted, 0), size - 1);
}

Tensor Lowering::gather(GatherOp op) {
  Tensor table = graph.inMemory((*this)[op.getInput()]);
  int64_t axis = op.getAxis(), indexRank = rankOf(op.getIndices());
  Tensor steps = graph.map(BinaryKind::Mul, boundedIndices(op.getIndices(), table.shape()[axis]),
                           table.layout.strides[axis]);

  // The table stands still along the indices' axes, and the indices along the table's.
  Tensor offsets = {steps.node, Layout::uniform(shapeOf(op))};
  llvm::copy(steps.layout.strides, offsets.layout.strides.begin() + axis);
  Shape &strides = table.layout.strides;
  strides.insert(strides.erase(strides.begin() + axis), indexRank, 0);
  return graph.add({.kind = NodeKind::Gather,
                    .type = elementTypeOf(op),
                    .shape = Shape(shapeOf(op)),
                    .operands = {resized(table, shapeOf(op)), offsets}});
}

Tensor Lowering::reduce(ReduceKind kind, const Tensor &input, Shape axes) {
  Sizes shape = input.shape();
  llvm::erase_if(axes, [&](int64_t axis) { return shape[axis] == 1; });
  if (axes.empty())
    return input;

  int64_t last = axes.back(), columns = product(shape.drop_front(last + 1));
  Shape reduced = reduceShape(shape, axes);
  if (columns > 1 && product(reduced) == columns && kind == ReduceKind::Sum &&
      graph.typeOf(input).isF32()) {
    Shape rowsAndColumns(shape.take_front(last + 1));
    rowsAndColumns.push_back(columns);
    return graph.add({.kind = NodeKind::ColumnSum,
                      .type = graph.typeOf(input),
                      .shape = reduced,
                      .operands = {graph.reshape(input, rowsAndColumns)}});
  }
  axes.pop_back();
  return reduce(
      kind, columns > 1 ? reduceOuterAxis(kind, input, last) : graph.reduceRows(kind, input), axes);
}

Tensor Lowering::reduceOuterAxis(ReduceKind kind, const Tensor &input, int64_t axis) {
  constexpr int64_t kMostSlices = 8;
  Shape shape = reduceShape(input.shape(), axis);
  // A short axis, such as the query heads that share a key head, is combined slice by slice.
  if (input.shape()[axis] <= kMostSlices) {
    Shape starts(shape.size(), 0), steps(shape.size(), 1);
    auto slice = [&] { return Tensor{input.node, input.layout.sliced(starts, steps, shape)}; };
    Tensor result = slice();
    while (++starts[axis] < input.shape()[axis])
      result = graph.map(combinerOf(kind), {result, slice()});
    return result;
  }
  Shape order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + axis, order.begin() + axis + 1, order.end());
  return graph.reshape(graph.reduceRows(kind, {input.node, input.layout.permuted(order)}), shape);
}

void Lowering::yield(mlir::Value value, uint32_t index) {
  if (isEmpty(value))
    return;
  graph.origin = "copy";
  Tensor tensor = (*this)[value];
  if (!graph[tensor.node].isComputed() || !graph.isWhole(tensor) ||
      graph[graph.bufferOf(tensor.node)].place)
    tensor = graph.copy(tensor);
  graph[graph.bufferOf(tensor.node)].place = {Space::Result, index};
  graph[tensor.node].isOutput = true;
}

} // namespace neb::fusion
