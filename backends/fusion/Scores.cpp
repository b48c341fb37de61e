#include "backends/fusion/Scores.h"

#include "support/Random.h"

#include <limits>

namespace neb::fusion {

AttentionOptions AttentionOptions::of(mlir::Operation *operation) {
  auto read = [](auto op, bool isGradient) {
    Shape scores(shapeOf(op.getQuery()));
    scores.back() = shapeOf(op.getKey())[2];
    return AttentionOptions{
        isGradient,    scores,         op.getBias(), op.getDropoutKeys(),
        op.getScale(), op.getCausal(), op.getRate(), static_cast<int64_t>(op.getStream())};
  };
  if (auto gradient = llvm::dyn_cast<AttentionGradOp>(operation))
    return read(gradient, true);
  return read(llvm::cast<AttentionOp>(operation), false);
}

/// `deriveKey` of support/Random.h.
static Tensor deriveKeys(Graph &graph, const Tensor &keys, const Tensor &counters) {
  auto mix = [&](const Tensor &bits, int shift) {
    return graph.map(BinaryKind::Xor, {bits, graph.map(BinaryKind::Shr, bits, shift)});
  };
  Tensor steps = graph.map(BinaryKind::Mul, graph.map(BinaryKind::Add, counters, 1), kCounterStep);
  Tensor bits = graph.map(BinaryKind::Add, {resized(keys, steps.shape()), steps});
  bits = graph.map(BinaryKind::Mul, mix(bits, 16), kMixFirst);
  bits = graph.map(BinaryKind::Mul, mix(bits, 15), kMixSecond);
  return mix(bits, 16);
}

Tensor deriveRowKeys(Graph &graph, const Tensor &batchKeys, const AttentionOptions &options) {
  mlir::Type type = graph.typeOf(batchKeys);
  Shape shape = {options.scoreShape[0], 1, 1, 1};
  Tensor keys = deriveKeys(graph, graph.reshape(batchKeys, shape),
                           graph.splat(type, static_cast<uint32_t>(options.stream), shape));
  for (int64_t axis : {1, 2}) {
    shape[axis] = options.scoreShape[axis];
    keys = deriveKeys(graph, keys, graph.iota(type, shape, axis));
  }
  return resized(keys, options.scoreShape);
}

namespace {

class ScoreKernelBuilder {
public:
  ScoreKernelBuilder(const Graph &stage, const Call &call)
      : stage(stage), call(call), options(AttentionOptions::of(call.op)), shape(options.scoreShape),
        graph(call.op->getContext()), f32(graph.builder.getF32Type()),
        i32(graph.builder.getI32Type()) {
    group.domain = {product(shape.drop_back()), shape.back()};
  }

  Kernel build() {
    Tensor probabilities = softmax(masked(tile(0)));
    Tensor kept = options.dropoutKeys ? keepFactors() : Tensor();
    auto dropout = [&](const Tensor &values) {
      return options.dropoutKeys ? graph.map(BinaryKind::Mul, {values, kept}) : values;
    };
    store(dropout(probabilities), {Space::Task, 0});
    if (options.isGradient) {
      // With P the probabilities and dP their gradient, that of the scores is P (dP - sum(P dP)).
      Tensor gradient = dropout(tile(1));
      Tensor mean = perRow(ReduceKind::Sum, graph.map(BinaryKind::Mul, {gradient, probabilities}));
      Tensor centered = graph.map(BinaryKind::Sub, {gradient, resized(mean, shape)});
      Tensor scoreGradient = graph.map(BinaryKind::Mul, {centered, probabilities});
      store(scoreGradient, {Space::Task, 1});
      if (call.outputs.size() == 4)
        store(scoreGradient, placeOf(call.outputs.back()));
    }
    for (NodeId id = 0; id < graph.size(); ++id)
      if (graph[id].isComputed())
        group.members.push_back(id);
    return buildKernel(graph, group);
  }

private:
  Place placeOf(const Tensor &outer) const { return *stage[stage.bufferOf(outer.node)].place; }
  Tensor tile(uint32_t index) { return graph.input({Space::Task, index}, f32, shape); }
  Tensor borrow(const Tensor &outer) {
    return {graph.input(placeOf(outer), stage.typeOf(outer), shape).node, outer.layout};
  }

  void store(const Tensor &values, Place place) {
    group.stored.push_back(graph.copy(values).node);
    graph[group.stored.back()].place = place;
  }

  Tensor perRow(ReduceKind kind, const Tensor &values) {
    return shape.back() == 1 ? values : graph.reduceRows(kind, values);
  }

  Tensor masked(Tensor scores) {
    if (options.bias)
      scores = graph.map(BinaryKind::Add, {scores, borrow(call.inputs[options.matrixInputs()])});
    if (!options.causal)
      return scores;
    Tensor seen = graph.map(Predicate::Le, {graph.iota(i32, shape, 3), graph.iota(i32, shape, 2)});
    Tensor hidden = graph.splat(f32, -std::numeric_limits<double>::infinity(), shape);
    return graph.map(Movement::Select, {seen, scores, hidden});
  }

  /// The two bounds turn a row that is all minus infinity into zeros, and touch no other: its
  /// largest score is finite and its sum is at least one.
  Tensor softmax(const Tensor &scores) {
    Tensor largest = graph.map(BinaryKind::Max, perRow(ReduceKind::Max, scores),
                               std::numeric_limits<float>::lowest());
    Tensor weights =
        graph.map(UnaryKind::Exp, {graph.map(BinaryKind::Sub, {scores, resized(largest, shape)})});
    Tensor sum = graph.map(BinaryKind::Max, perRow(ReduceKind::Sum, weights), 0.5);
    Tensor inverse = graph.map(BinaryKind::Div, {graph.splat(f32, 1, sum.shape()), sum});
    return graph.map(BinaryKind::Mul, {weights, resized(inverse, shape)});
  }

  Tensor keepFactors() {
    // Comparisons are signed; flipping both top bits orders the keys as unsigned numbers.
    constexpr uint32_t kTopBit = 1U << 31;
    Tensor keys = deriveKeys(graph, borrow(call.inputs.back()), graph.iota(i32, shape, 3));
    Tensor dropped = graph.map(Predicate::Lt, graph.map(BinaryKind::Xor, keys, kTopBit),
                               dropThreshold(options.rate) ^ kTopBit);
    return graph.map(Movement::Select, {dropped, graph.splat(f32, 0, shape),
                                        graph.splat(f32, 1 / (1 - options.rate), shape)});
  }

  const Graph &stage;
  const Call &call;
  AttentionOptions options;
  Sizes shape;
  Graph graph;
  mlir::Type f32;
  mlir::Type i32;
  Group group;
};

} // namespace

Kernel buildScoreKernel(const Graph &stage, const Call &call) {
  return ScoreKernelBuilder(stage, call).build();
}

} // namespace neb::fusion
