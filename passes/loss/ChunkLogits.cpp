#include "ir/Builder.h"
#include "passes/Cost.h"
#include "passes/Passes.h"
#include "passes/Placement.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_CHUNKLOGITSPASS
#include "passes/Passes.h.inc"

namespace {

/// With fewer classes, logits are no larger than other activations.
constexpr int64_t kLeastClasses = 1024;
/// Each chunk adds steps to the program.
constexpr int64_t kMostChunks = 16;

/// `cross_entropy(shape(states x weight + bias), labels)`, where nothing needs the logits whole.
struct Head {
  CrossEntropyOp loss;
  MatmulOp product;
  Value bias; ///< Null if there is none.
  /// The ops of `shape`, such as a soft cap, from the last.
  SmallVector<Operation *> shaping;
  ArgmaxOp classes; ///< Only in evaluation.
  Traits traits;    ///< Of its device.

  int64_t positions() const { return sizeOf(CrossEntropyOp(loss).getLabels()); }
  int64_t chunks() const {
    return std::clamp<int64_t>(positions() / traits.leastChunkPositions, 1, kMostChunks);
  }
};

/// The vector that `value` repeats along its last axis, or null.
Value repeatedVector(Value value) {
  int64_t size = shapeOf(value).back();
  if (auto broadcast = value.getDefiningOp<BroadcastOp>())
    value = broadcast.getInput();
  return sizeOf(value) == size && shapeOf(value).back() == size ? value : Value();
}

bool isNumber(Value value) {
  SplatElementsAttr number;
  return matchPattern(value, m_Constant(&number));
}

/// The operand of a function of each element alone, such as a scale or `tanh`, or null.
Value shapedOperand(Operation *op) {
  if (!isa<UnaryOp, BinaryOp>(op))
    return nullptr;
  auto tensors = llvm::filter_to_vector(op->getOperands(), [](Value it) { return !isNumber(it); });
  return tensors.size() == 1 ? tensors.front() : nullptr;
}

Value buildShaping(Builder &b, Operation *op, Value input) {
  Operation *copy = op->clone();
  for (OpOperand &operand : copy->getOpOperands()) {
    SplatElementsAttr number;
    bool isSplat = matchPattern(operand.get(), m_Constant(&number));
    operand.set(isSplat ? b.constant(number.resizeSplat(typeOf(input))) : input);
  }
  copy->getResult(0).setType(input.getType());
  return b.ops.insert(copy)->getResult(0);
}

std::optional<Head> matchHead(CrossEntropyOp loss, const Route &route) {
  Head head = {.loss = loss, .traits = traitsOf(route[placeOf(loss.getOperation()).segment])};
  Value value = loss.getLogits();
  int64_t classes = shapeOf(value).back();
  if (head.positions() == 0 || head.traits.leastChunkPositions == 0)
    return std::nullopt;
  for (Operation *user : value.getUsers()) {
    auto argmax = dyn_cast<ArgmaxOp>(user);
    if (argmax && !head.classes && argmax.getAxis() == rankOf(value) - 1)
      head.classes = argmax;
    else if (user != loss)
      return std::nullopt;
  }

  while (!(head.product = value.getDefiningOp<MatmulOp>())) {
    auto sum = value.getDefiningOp<BinaryOp>();
    if (auto reshape = value.getDefiningOp<ReshapeOp>()) {
      value = reshape.getInput();
    } else if (Value input = head.bias ? Value() : shapedOperand(value.getDefiningOp())) {
      head.shaping.push_back(value.getDefiningOp());
      value = input;
    } else if (sum && sum.getKind() == BinaryKind::Add && !head.bias) {
      bool biasIsLast = repeatedVector(sum.getRhs()) != nullptr;
      head.bias = repeatedVector(sum->getOperand(biasIsLast));
      value = sum->getOperand(!biasIsLast);
      if (!head.bias)
        return std::nullopt;
    } else {
      return std::nullopt;
    }
    if (!value.hasOneUse() || rankOf(value) == 0 || shapeOf(value).back() != classes)
      return std::nullopt;
  }
  Value weight = head.product.getRhs();
  if (head.product.getTransposeLhs() || rankOf(weight) != 2 || !weight.getDefiningOp<ReadOp>() ||
      placeOf(head.product.getOperation()) != placeOf(loss.getOperation()))
    return std::nullopt;
  return head;
}

/// Where each position goes if those with a label come first, and each kind keeps its order.
Value buildLabelledFirst(Builder &b, Value labels, Value indices) {
  Value labelled = b.compare(Predicate::Ge, labels, 0);
  Value soFar = b.create<CumsumOp>(b.convert(labelled, b.ops.getI32Type()), 0, false);
  Value all = b.sliceAxis(soFar, 0, sizeOf(labels) - 1, 1);
  return b.select(labelled, b.sub(soFar, 1), b.add(all, b.sub(indices, soFar)));
}

/// With `followsGradient`, the chunks are marked for `neb-differentiate`.
void chunk(Head head, bool isTraining, bool followsGradient) {
  PlacingBuilder ops(head.loss.getContext());
  ops.place = placeOf(head.loss.getOperation());
  ops.setInsertionPoint(head.loss);
  Builder b(ops, head.product.getLoc());
  int64_t positions = head.positions();
  Value states = head.product.getLhs(), labels = b.reshape(head.loss.getLabels(), {positions});
  states = b.reshape(states, {positions, shapeOf(states).back()});
  Value bias = head.bias ? b.reshape(head.bias, {sizeOf(head.bias)}) : Value();

  // Shapes are static, so ignored positions cannot be dropped. They become zeros at the end.
  Value places;
  if (isTraining && head.traits.skipsZeroTails) {
    Value indices = b.iota({positions}, ops.getI32Type(), 0);
    places = buildLabelledFirst(b, labels, indices);
    Value order = b.scatter(ScatterKind::Replace, indices, places, indices, 0);
    labels = b.gather(labels, order, 0);
    states = b.select(b.compare(Predicate::Ge, b.unsqueeze(labels, -1), 0),
                      b.gather(states, order, 0), 0);
  }

  SmallVector<Value> losses, classes;
  for (int64_t index = 0, count = head.chunks(); index < count; ++index) {
    int64_t start = positions * index / count, size = positions * (index + 1) / count - start;
    Value ownLabels = b.sliceAxis(labels, 0, start, size);
    Value product = b.matmul(b.sliceAxis(states, 0, start, size), head.product.getRhs(), false,
                             head.product.getTransposeRhs());
    Value logits = bias ? b.add(product, bias) : product;
    for (Operation *op : llvm::reverse(head.shaping))
      logits = buildShaping(b, op, logits);
    losses.push_back(b.create<CrossEntropyOp>(typeOf(ownLabels).clone(elementTypeOf(logits)),
                                              logits, ownLabels));
    if (head.classes)
      classes.push_back(b.argmax(logits, -1));
    if (places)
      product.getDefiningOp()->setAttr(kZeroTailAttr, ops.getUnitAttr());
    if (followsGradient)
      for (Operation &op :
           llvm::make_range(Block::iterator(product.getDefiningOp()), ops.getInsertionPoint()))
        op.setAttr(kChunkAttr, ops.getI64IntegerAttr(index));
  }

  Value all = b.concat(losses, 0);
  head.loss.replaceAllUsesWith(
      b.reshape(places ? b.gather(all, places, 0) : all, shapeOf(head.loss)));
  if (head.classes)
    head.classes.replaceAllUsesWith(b.reshape(b.concat(classes, 0), shapeOf(head.classes)));
}

/// A graph's head, if it has just one. A loss over few classes beside it does not count.
std::optional<Head> findHead(GraphOp graph, const Route &route) {
  auto losses = llvm::filter_to_vector(graph.getOps<CrossEntropyOp>(), [](CrossEntropyOp loss) {
    return shapeOf(loss.getLogits()).back() >= kLeastClasses;
  });
  if (losses.size() != 1)
    return std::nullopt;
  std::optional<Head> head = matchHead(losses.front(), route);
  // The chunks are built where the loss stands.
  if (head && head->classes && head->classes->isBeforeInBlock(head->loss))
    return std::nullopt;
  return head;
}

struct ChunkLogits : impl::ChunkLogitsPassBase<ChunkLogits> {
  void runOnOperation() override {
    FailureOr<Route> route = readRoute(getOperation());
    if (failed(route))
      return signalPassFailure();
    auto isCut = [](const std::optional<Head> &head) { return head && head->chunks() > 1; };

    for (GraphOp graph : graphsOf(getOperation(), GraphMode::Eval))
      if (std::optional<Head> head = findHead(graph, *route); isCut(head)) {
        chunk(*head, /*isTraining=*/false, /*followsGradient=*/false);
        eraseDeadOps(*graph.getBody());
      }

    // The same stage must add to an accumulator in every bucket, so all are treated alike.
    auto heads = llvm::map_to_vector<4>(graphsOf(getOperation(), GraphMode::Train),
                                        [&](GraphOp graph) { return findHead(graph, *route); });
    if (!llvm::all_of(heads, [](const std::optional<Head> &head) { return head.has_value(); }))
      return;
    // One chunk would give up deferring its weight's gradient for nothing, if it has one.
    auto weight =
        heads.empty() ? ReadOp() : heads.front()->product.getRhs().getDefiningOp<ReadOp>();
    // But only within a stage can a backend give the logits' rows the length that it wants.
    auto isUnaligned = [](std::optional<Head> &head) {
      return shapeOf(head->product).back() % head->traits.rowAlignment != 0;
    };
    bool followsGradient =
        llvm::any_of(heads, isCut) || llvm::any_of(heads, isUnaligned) ||
        (weight && getOperation().lookupSymbol<VariableOp>(weight.getVariable()).getKind() !=
                       VariableKind::Weight);
    for (std::optional<Head> &head : heads) {
      Block &body = *head->loss->getBlock();
      chunk(*head, /*isTraining=*/true, followsGradient);
      eraseDeadOps(body);
    }
  }
};

} // namespace
} // namespace neb
