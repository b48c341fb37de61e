// Calls, and stores to variables. The inputs and outputs of each call are:
//
//   matmul          lhs [.., M, K], rhs [.., K, N], low-rank pair?  -> [.., M, N]
//   routed_matmul   dense lhs, rhs [E, K, N], dense i64 choices     -> the op's result, dense
//   routed_outer    dense lhs, dense rhs, dense i64 choices         -> the op's result, dense
//   attention       query, key, value, bias?, row keys?             -> the op's results
//   attention_grad  gradient, query, key, value, log-sum-exp,
//                   mean gradient or output, bias?, row keys?       -> the op's results
//   scatter         dense i64 indices within the axis, dense updates -> the target, in place
//   cumsum                                                          -> the target, in place
//   matrix_scan     dense factors                                   -> the terms, in place
//   svd             dense input                                     -> the op's results, dense
//
// Matrices keep whatever strides BLAS can read. A `matmul` or `routed_outer` whose output
// overwrites a node adds to it. A product's `rhs` may be a whole weight as it is held, in fewer
// bits than `lhs`; see ir/Widening.h. The product of a low-rank pair, [M, R] and [R, N], is added
// too. So LoRA takes no pass of its own. With `CallAbilities::roundsResults`, the output of a
// product of bf16 may be bf16 too, and then have a `scale`.
#include "backends/fusion/Lowering.h"
#include "backends/fusion/Scores.h"
#include "ir/Widening.h"

#include <numeric>

namespace neb::fusion {

static Tensor swapLastAxes(Tensor tensor) {
  for (Shape *sizes : {&tensor.layout.shape, &tensor.layout.strides})
    std::swap(sizes->back(), (*sizes)[sizes->size() - 2]);
  return tensor;
}

/// A call can write its matrices in any order, so it takes that of a transpose which follows.
static Tensor outputFor(mlir::Value result) {
  auto isYield = [](mlir::Operation *user) { return llvm::isa<YieldOp>(user); };
  for (mlir::Operation *user : result.getUsers()) {
    auto transpose = llvm::dyn_cast<TransposeOp>(user);
    if (!transpose || llvm::any_of(result.getUsers(), isYield))
      continue;
    Shape inverse = inversePermutation(transpose.getPermutation());
    Layout layout = Layout::dense(shapeOf(transpose)).permuted(inverse);
    if (layout.holdsMatrices())
      return {kNoNode, layout};
  }
  return {kNoNode, Layout::dense(shapeOf(result))};
}

static Tensor denseOutput(mlir::Value result) { return {kNoNode, Layout::dense(shapeOf(result))}; }

Tensor Lowering::dense(const Tensor &tensor) {
  return tensor.layout.isDense() ? graph.inMemory(tensor) : graph.copy(tensor);
}

Tensor Lowering::matrices(const Tensor &tensor) {
  return tensor.layout.holdsMatrices() ? graph.inMemory(tensor) : graph.copy(tensor);
}

llvm::ArrayRef<Tensor> Lowering::addCall(Call call, NodeId overwrites) {
  for (auto [output, result] : llvm::zip_equal(call.outputs, call.op->getResults())) {
    Node node = {.kind = NodeKind::CallResult,
                 .type = elementTypeOf(result),
                 .shape = output.layout.shape,
                 .operands = {call.inputs.begin(), call.inputs.end()},
                 .call = static_cast<int32_t>(graph.calls.size()),
                 .overwrites = overwrites};
    if (overwrites != kNoNode)
      node.operands.push_back({overwrites, Layout::dense(node.shape)});
    output.node = graph.add(std::move(node)).node;
  }
  return graph.calls.emplace_back(std::move(call)).outputs;
}

Call Lowering::matmulCall(MatmulOp op) {
  Tensor lhs = (*this)[op.getLhs()], rhs = matrices((*this)[op.getRhs()]);
  bool isHeld = isWidenedInProducts(op.getRhs().getDefiningOp());
  if (isHeld)
    rhs.layout = Layout::dense(shapeOf(op.getRhs()));
  if (op.getTransposeRhs())
    rhs = swapLastAxes(rhs);
  if (isHeld || (rhs.layout.rank() < lhs.layout.rank() && !op.getTransposeLhs())) {
    // One large product is faster than many that share their right-hand side.
    int64_t rows = product(lhs.shape().drop_back());
    lhs = matrices(graph.reshape(lhs, {rows, lhs.shape().back()}));
    auto unpack = isHeld ? op.getRhs().getDefiningOp<UnpackOp>() : UnpackOp();
    return {op,
            {lhs, rhs},
            {{kNoNode, Layout::dense({rows, rhs.shape().back()})}},
            unpack ? static_cast<int>(unpack.getBits()) : 0};
  }
  lhs = op.getTransposeLhs() ? swapLastAxes(matrices(lhs)) : matrices(lhs);
  Sizes batch = lhs.shape().drop_back(rhs.layout.rank());
  rhs.layout.shape.insert(rhs.layout.shape.begin(), batch.begin(), batch.end());
  rhs.layout.strides.insert(rhs.layout.strides.begin(), batch.size(), 0);
  return {op, {lhs, rhs}, {outputFor(op)}};
}

Call Lowering::routedCall(mlir::Operation *op) {
  auto product = llvm::dyn_cast<RoutedMatmulOp>(op);
  mlir::Value given = op->getOperand(1), result = op->getResult(0);
  Tensor rhs = dense((*this)[given]);
  rhs.layout.shape = Shape(shapeOf(given));
  rhs.layout.strides = Layout::dense(shapeOf(given)).strides;
  auto unpack =
      isWidenedInProducts(given.getDefiningOp()) ? given.getDefiningOp<UnpackOp>() : UnpackOp();
  return {op,
          {dense((*this)[op->getOperand(0)]),
           product && product.getTransposeRhs() ? swapLastAxes(rhs) : rhs,
           boundedIndices(op->getOperand(2), shapeOf(product ? given : result)[0])},
          {denseOutput(result)},
          unpack ? static_cast<int>(unpack.getBits()) : 0};
}

Call Lowering::attentionCall(mlir::Operation *op) {
  AttentionOptions options = AttentionOptions::of(op);
  Call call = {op};
  // A vendor's library takes each head row by row.
  bool isRounded = elementTypeOf(op->getResult(0)).isBF16();
  auto suits = [&](const Layout &layout) {
    auto isAligned = [&](int64_t count) { return count % abilities.rowAlignment == 0; };
    auto holdsApart = [&](int64_t axis) {
      return layout.shape[axis] == 1 ||
             (layout.strides[axis] > 0 && isAligned(layout.strides[axis]));
    };
    return !isRounded || !isAligned(layout.shape[3]) ||
           (layout.strides[3] == 1 && isAligned(layout.offset) &&
            llvm::all_of(llvm::seq(3), holdsApart));
  };
  auto heads = [&](mlir::Value operand) {
    Tensor tensor = (*this)[operand];
    return suits(tensor.layout) ? matrices(tensor) : graph.copy(tensor);
  };
  for (mlir::Value operand : op->getOperands().take_front(options.matrixInputs()))
    call.inputs.push_back(heads(operand));
  if (auto gradient = llvm::dyn_cast<AttentionGradOp>(op))
    call.inputs.append({dense((*this)[gradient.getLogSumExp()]),
                        gradient.getOutput()
                            ? heads(gradient.getOutput())
                            : graph.inMemory((*this)[gradient.getMeanGradient()])});
  if (options.bias) {
    Tensor bias = (*this)[options.bias];
    // Only a splat or an iota is not in memory. It need not be written out where it repeats.
    Shape varying = bias.layout.shape;
    for (auto [size, stride] : llvm::zip_equal(varying, bias.layout.strides))
      size = stride == 0 ? 1 : size;
    call.inputs.push_back(resized(graph.inMemory(resized(bias, varying)), bias.shape()));
  }
  if (options.dropoutKeys)
    call.inputs.push_back(deriveRowKeys(graph, (*this)[options.dropoutKeys], options));
  for (mlir::OpResult result : op->getResults())
    call.outputs.push_back(result.getResultNumber() < (options.isGradient ? 3 : 1) &&
                                   suits(outputFor(result).layout)
                               ? outputFor(result)
                               : denseOutput(result));
  return call;
}

void Lowering::lowerCall(mlir::Operation *op) {
  Call call = {op};
  NodeId target = kNoNode;
  if (auto matmul = llvm::dyn_cast<MatmulOp>(op)) {
    call = matmulCall(matmul);
  } else if (llvm::isa<RoutedMatmulOp, RoutedOuterOp>(op)) {
    call = routedCall(op);
  } else if (auto scan = llvm::dyn_cast<MatrixScanOp>(op)) {
    call = {op, {dense((*this)[scan.getFactors()])}, {denseOutput(scan)}};
    target = graph.copy((*this)[scan.getTerms()]).node;
  } else if (llvm::isa<AttentionOp, AttentionGradOp>(op)) {
    call = attentionCall(op);
  } else {
    call.outputs = llvm::map_to_vector(op->getResults(), denseOutput);
    Tensor input = (*this)[op->getOperand(0)];
    if (llvm::isa<SvdOp>(op))
      call.inputs = {dense(input)};
    else
      target = graph.copy(input).node;
    if (auto scatter = llvm::dyn_cast<ScatterOp>(op))
      call.inputs = {boundedIndices(scatter.getIndices(), input.shape()[scatter.getAxis()]),
                     dense((*this)[scatter.getUpdates()])};
  }
  for (auto [output, result] : llvm::zip_equal(addCall(call, target), op->getResults()))
    tensors[result] = graph.reshape(output, shapeOf(result));
}

/// A store must not read a variable that another store replaces, or two could wait for each other.
Tensor Lowering::detached(const Tensor &tensor) const {
  return {snapshots.lookup_or(tensor.node, tensor.node), tensor.layout};
}

void Lowering::write(NodeId &variable, mlir::Value value) {
  Tensor source = detached((*this)[value]);
  // In the shape in which it was computed, the store joins the kernel that computes it.
  if (value.getDefiningOp<ReshapeOp>() && graph[source.node].isComputed() && graph.isWhole(source))
    source.layout = Layout::dense(graph[source.node].shape);
  NodeId written = graph.copy(source).node;
  graph[written].overwrites = std::exchange(variable, written);
}

/// The op that computes `value` for one use alone, looking through views that keep every element.
static mlir::Operation *soleProducer(mlir::Value value) {
  mlir::Operation *op = value.hasOneUse() ? value.getDefiningOp() : nullptr;
  return llvm::isa_and_present<ReshapeOp, TransposeOp>(op) ? soleProducer(op->getOperand(0)) : op;
}

/// Whether `call` is one product of f32 matrices, which are lying row by row.
static bool isPlainProduct(const Graph &graph, const Call &call) {
  return llvm::isa<MatmulOp>(call.op) && !call.op->hasAttr(kZeroTailAttr) && !call.hasLowRank() &&
         call.outputs[0].layout.rank() == 2 && call.outputs[0].layout.isDense() &&
         graph.typeOf(call.inputs[0]).isF32();
}

/// One call for both products, if one has a low rank and the other has not.
static std::optional<Call> foldLowRank(const Graph &graph, Call wide, Call narrow) {
  auto depthOf = [](const Call &call) { return call.inputs[0].shape().back(); };
  if (!isPlainProduct(graph, wide) || !isPlainProduct(graph, narrow) ||
      wide.outputs[0].shape() != narrow.outputs[0].shape())
    return std::nullopt;
  if (depthOf(wide) < depthOf(narrow))
    std::swap(wide, narrow);
  if (depthOf(narrow) > Call::kMostRank || depthOf(wide) <= Call::kMostRank ||
      !graph.typeOf(narrow.inputs[1]).isF32() || narrow.inputs[0].layout.strides.back() > 1)
    return std::nullopt;
  wide.inputs.append(narrow.inputs);
  return wide;
}

/// A sum of products, as a gradient with several paths is, builds up in the first one's memory.
std::optional<Tensor> Lowering::sumInCall(BinaryOp sum) {
  Tensor first = (*this)[sum.getLhs()];
  mlir::Operation *producer = soleProducer(sum.getLhs());
  if (!llvm::isa_and_present<MatmulOp, BinaryOp>(producer) || !graph.isWhole(first) ||
      graph[first.node].kind != NodeKind::CallResult)
    return std::nullopt;
  NodeId earlier = first.node;
  if (!accumulateInCall(first.node, sum.getRhs()))
    return std::nullopt;
  if (auto both = foldLowRank(graph, graph.calls[graph[earlier].call], graph.calls.back())) {
    graph.origin = graph[earlier].origin;
    first.node = addCall(*both, graph[earlier].overwrites).front().node;
  }
  return first;
}

/// Lets a product write the rounding of its result. It may be times a number, as LoRA's first one
/// is, or a sum that has built up in one product's memory.
std::optional<Tensor> Lowering::roundInCall(ConvertOp op) {
  mlir::Value value = op.getInput();
  mlir::FloatAttr scale;
  if (auto scaling = value.getDefiningOp<BinaryOp>();
      scaling && scaling.getKind() == BinaryKind::Mul && value.hasOneUse() &&
      scaling.getLhs().getDefiningOp<MatmulOp>())
    scale = llvm::dyn_cast_if_present<mlir::FloatAttr>(graph[(*this)[scaling.getRhs()].node].splat);
  value = scale ? value.getDefiningOp()->getOperand(0) : value;
  if (!abilities.roundsResults || !isRounding(op) ||
      !llvm::isa_and_present<MatmulOp, BinaryOp>(soleProducer(value)))
    return std::nullopt;
  llvm::SmallVector<NodeId> terms;
  for (NodeId id = (*this)[value].node; id != kNoNode; id = graph[id].overwrites) {
    if (graph[id].kind != NodeKind::CallResult || terms.size() == kMostRoundedTerms)
      return std::nullopt;
    if (const Call &call = graph.calls[graph[id].call];
        !llvm::isa<MatmulOp>(call.op) || !graph.typeOf(call.inputs[0]).isBF16())
      return std::nullopt;
    terms.push_back(id);
  }
  for (NodeId id : terms) {
    graph[id].type = elementTypeOf(op);
    graph.calls[graph[id].call].scale = scale ? scale.getValueAsDouble() : 1;
  }
  return (*this)[value];
}

/// Whether `value` is a product or a scatter, or a sum with such a term, as a tied weight's is.
static bool hasCallTerm(mlir::Value value) {
  auto sum = value.getDefiningOp<BinaryOp>();
  if (sum && sum.getKind() == BinaryKind::Add && value.hasOneUse())
    return llvm::any_of(sum.getOperands(), hasCallTerm);
  return llvm::isa_and_present<MatmulOp, RoutedOuterOp, ScatterOp>(soleProducer(value));
}

void Lowering::accumulate(NodeId &variable, mlir::Value value) {
  if (hasCallTerm(value)) {
    if (auto sum = value.getDefiningOp<BinaryOp>()) {
      accumulate(variable, sum.getLhs());
      return accumulate(variable, sum.getRhs());
    }
    if (accumulateInCall(variable, value))
      return;
  }
  Tensor old = {variable, Layout::dense(shapeOf(value))};
  variable = graph.map(BinaryKind::Add, {old, detached((*this)[value])}).node;
  graph[variable].overwrites = old.node;
}

/// Lets a product add to the variable itself, and a scatter into zeros touch only its rows. The
/// call is made again for that, and the first one falls dead.
bool Lowering::accumulateInCall(NodeId &variable, mlir::Value value) {
  Tensor term = (*this)[value];
  if (graph[term.node].kind != NodeKind::CallResult || !graph.isWhole(term))
    return false;
  Call call = graph.calls[graph[term.node].call];
  if (call.op != soleProducer(value) || !hasCallTerm(value))
    return false;
  if (auto scatter = llvm::dyn_cast<ScatterOp>(call.op)) {
    mlir::TypedAttr start = graph[(*this)[scatter.getInput()].node].splat;
    if (scatter.getKind() != ScatterKind::Add || !start ||
        start != graph.builder.getZeroAttr(start.getType()))
      return false;
  }
  for (Tensor &input : call.inputs)
    input = detached(input);
  llvm::StringRef origin = std::exchange(graph.origin, graph[term.node].origin);
  variable = addCall(call, variable).front().node;
  graph.origin = origin;
  return true;
}

} // namespace neb::fusion
