#include "backends/fusion/Scores.h"

#include "support/Random.h"

#include <limits>

namespace neb::fusion {

AttentionOptions AttentionOptions::of(mlir::Operation *operation) {
  auto read = [](auto op, bool isGradient) {
    Shape scores(shapeOf(op.getQuery()));
    scores.back() = shapeOf(op.getKey())[2];
    return AttentionOptions{
        isGradient,     scores,         op.getBias(), op.getDropoutKeys(),
        op.getScale(),  op.getCausal(), op.getRate(), static_cast<int64_t>(op.getStream()),
        op.getWindow(), op.getCap()};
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
  ScoreKernelBuilder(const Graph &stage, const Call &call, KeySpan span)
      : stage(stage), call(call), options(AttentionOptions::of(call.op)), shape(options.scoreShape),
        graph(call.op->getContext()), f32(graph.builder.getF32Type()),
        i32(graph.builder.getI32Type()) {
    shape.back() = span.count;
    group.domain = {product(Sizes(shape).drop_back()), span.count};
    keys = graph.iota(i32, shape, 3);
    if (span.before) {
      Tensor tileStart =
          graph.map(BinaryKind::And, graph.iota(i32, shape, 2), -span.queriesPerTile);
      firstKey = graph.map(BinaryKind::Max, graph.map(BinaryKind::Sub, tileStart, *span.before), 0);
      keys = graph.map(BinaryKind::Add, {keys, *firstKey});
    }
  }

  Kernel build() {
    Tensor scores = tile(0), capped;
    if (options.cap > 0) {
      capped = graph.map(UnaryKind::Tanh, {graph.map(BinaryKind::Mul, scores, 1 / options.cap)});
      scores = graph.map(BinaryKind::Mul, capped, options.cap);
    }
    scores = masked(scores);
    Tensor probabilities = options.isGradient ? softmaxAgain(scores) : softmax(scores);
    Tensor kept = options.dropoutKeys ? keepFactors() : Tensor();
    auto dropout = [&](const Tensor &values) {
      return options.dropoutKeys ? graph.map(BinaryKind::Mul, {values, kept}) : values;
    };
    store(dropout(probabilities), {Space::Task, 0});
    if (options.isGradient) {
      // With P the probabilities and dP their gradient, that of the scores is P (dP - sum(P dP)).
      Tensor mean = borrow(call.inputs[AttentionOptions::kMeanGradientInput]);
      Tensor gradient = graph.map(BinaryKind::Sub, {dropout(tile(1)), mean});
      gradient = graph.map(BinaryKind::Mul, {gradient, probabilities});
      if (call.outputs.size() == 4)
        store(gradient, placeOf(call.outputs.back()));
      if (options.cap > 0) {
        Tensor square = graph.map(BinaryKind::Mul, {capped, capped});
        Tensor slope = graph.map(BinaryKind::Sub, {graph.splat(f32, 1, shape), square});
        gradient = graph.map(BinaryKind::Mul, {gradient, slope});
      }
      store(gradient, {Space::Task, 1});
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
    return {graph.input(placeOf(outer), stage.typeOf(outer), shape).node,
            outer.layout.resized(shape)};
  }

  void store(const Tensor &values, Place place) {
    group.stored.push_back(graph.copy(values).node);
    graph[group.stored.back()].place = place;
  }

  Tensor perRow(ReduceKind kind, const Tensor &values) {
    return shape.back() == 1 ? values : graph.reduceRows(kind, values);
  }

  Tensor bias() {
    Tensor all = borrow(call.inputs[options.biasInput()]);
    if (!firstKey || all.layout.strides.back() == 0)
      return all;
    Tensor first = graph.map(Movement::Convert, {*firstKey}, graph.builder.getI64Type());
    return graph.add(
        {.kind = NodeKind::Gather,
         .type = f32,
         .shape = shape,
         .operands = {all, graph.map(BinaryKind::Mul, first, all.layout.strides.back())}});
  }

  Tensor masked(Tensor scores) {
    if (options.bias)
      scores = graph.map(BinaryKind::Add, {scores, bias()});
    Tensor queries = graph.iota(i32, shape, 2);
    auto hideUnless = [&](Predicate predicate, int64_t distance) {
      Tensor seen = graph.map(predicate, {keys, graph.map(BinaryKind::Add, queries, distance)});
      Tensor hidden = graph.splat(f32, -std::numeric_limits<double>::infinity(), shape);
      scores = graph.map(Movement::Select, {seen, scores, hidden});
    };
    if (options.causal || options.window > 0)
      hideUnless(Predicate::Lt, options.causal ? 1 : options.window);
    if (options.window > 0)
      hideUnless(Predicate::Gt, -options.window);
    return scores;
  }

  /// From the two terms of the log-sum-exp.
  Tensor softmaxAgain(Tensor scores) {
    Tensor term = {call.inputs[AttentionOptions::kLogSumExpInput].node,
                   Layout::dense(reduceShape(shape, 3))};
    for (int index = 0; index < 2; ++index, term.layout.offset += group.domain.rows)
      scores = graph.map(BinaryKind::Sub, {scores, borrow(term)});
    return graph.map(UnaryKind::Exp, {scores});
  }

  /// The two bounds turn a row that is all minus infinity into zeros, and touch no other: its
  /// largest score is finite and its sum is at least one.
  Tensor softmax(const Tensor &scores) {
    Tensor largest = graph.map(BinaryKind::Max, perRow(ReduceKind::Max, scores),
                               std::numeric_limits<float>::lowest());
    Tensor weights =
        graph.map(UnaryKind::Exp, {graph.map(BinaryKind::Sub, {scores, resized(largest, shape)})});
    Tensor sum = graph.map(BinaryKind::Max, perRow(ReduceKind::Sum, weights), 1);
    if (call.outputs.size() == 2) {
      Place place = placeOf(call.outputs[1]);
      store(largest, place);
      place.offsetBytes += group.domain.rows * byteWidth(f32);
      store(graph.map(UnaryKind::Log, {sum}), place);
    }
    Tensor inverse = graph.map(BinaryKind::Div, {graph.splat(f32, 1, sum.shape()), sum});
    return graph.map(BinaryKind::Mul, {weights, resized(inverse, shape)});
  }

  Tensor keepFactors() {
    // Comparisons are signed; flipping both top bits orders the keys as unsigned numbers.
    constexpr uint32_t kTopBit = 1U << 31;
    Tensor draws = deriveKeys(graph, borrow(call.inputs.back()), keys);
    Tensor dropped = graph.map(Predicate::Lt, graph.map(BinaryKind::Xor, draws, kTopBit),
                               dropThreshold(options.rate) ^ kTopBit);
    return graph.map(Movement::Select, {dropped, graph.splat(f32, 0, shape),
                                        graph.splat(f32, 1 / (1 - options.rate), shape)});
  }

  const Graph &stage;
  const Call &call;
  AttentionOptions options;
  Shape shape;
  Graph graph;
  mlir::Type f32;
  mlir::Type i32;
  Group group;
  Tensor keys; ///< Their positions.
  std::optional<Tensor> firstKey;
};

} // namespace

Kernel buildScoreKernel(const Graph &stage, const Call &call, KeySpan span) {
  return ScoreKernelBuilder(stage, call, span).build();
}

} // namespace neb::fusion
