// Attention whose scores never leave the registers, after FlashAttention-2 (Dao, 2023).
//
// A block owns some rows of one head, 16 for each warp, and all rows of the other side pass through
// its shared memory a tile at a time. The result and the queries' gradient come from blocks that
// own queries; those of the keys and values from blocks that own keys. So each sum has one owner
// and one order. The gradient finds the probabilities again, from their log-sum-exp.
//
// A head has Q [queries, D], K [keys, D], V [keys, E] and the result O [queries, E]. Its scores
// S = cap(scale Q K^T) + bias, P = softmax(S) and W = dropout(P) are [queries, keys]. dX is the
// gradient of X, and has its shape.
#include "backends/cuda/compiler/Attention.h"

#include "backends/cuda/compiler/Tiles.h"
#include "backends/fusion/Scores.h"
#include "support/Random.h"

#include <numbers>

namespace neb::cuda {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// What the gradient is given of each query: over its keys, max(S), log(sum(exp(S - max(S)))) and
/// sum(P dP).
enum Statistic : uint8_t { kLargest, kLogSum, kMeanGradient };
constexpr int kStatistics = 3;

struct Problem {
  fusion::AttentionOptions options;
  const Operands &operands;
  bool keepsF32;
  int warps;
  int tileRows;

  const View &input(size_t index) const { return operands.inputs[options.isGradient + index]; }
  const View &query() const { return input(0); }
  const View &key() const { return input(1); }
  const View &value() const { return input(2); }
  /// As [batch, heads, queries, 1].
  View statistic(int kind) const {
    using fusion::AttentionOptions;
    if (kind == kMeanGradient)
      return operands.inputs[AttentionOptions::kMeanGradientInput];
    View terms = options.isGradient ? operands.inputs[AttentionOptions::kLogSumExpInput]
                                    : operands.outputs[1];
    terms.place.offsetBytes += kind * terms.strides[0] * fusion::byteWidth(terms.element);
    terms.shape = reduceShape(options.scoreShape, 3);
    terms.strides = fusion::Layout::dense(terms.shape).strides;
    return terms;
  }
  int64_t ownRows() const { return warps * kFragmentRows; }
  int64_t sharedBytes() const {
    int64_t ownValues = options.isGradient ? ownRows() : 0;
    return Tile::bytes(ownRows() + tileRows, key().shape[3]) +
           Tile::bytes(ownValues + tileRows, value().shape[3]);
  }
};

/// A lane's share of the scores of its block's rows against one tile.
struct Scores {
  Regs queries, keys, inside;
  Regs values;
  Regs slopes;    ///< Of the cap, if there is one.
  Regs kept;      ///< Dropout's factors, if there is dropout.
  Regs gradients; ///< Of the probabilities, before dropout.
};

class Block {
public:
  Block(Code &code, const Problem &problem, bool ownsKeys)
      : code(code), problem(problem), options(problem.options), ownsKeys(ownsKeys),
        multiplier(code, problem.keepsF32) {
    int64_t blocksPerHead = divideUp(options.scoreShape[ownsKeys ? 3 : 2], problem.ownRows());
    Reg blocks = code.parameter(blocksPerHead, code.i32);
    Reg heads = code.parameter(options.scoreShape[1], code.i32);
    firstOwn = code.block() % blocks * problem.ownRows();
    batch = (code.block() / blocks / heads).to(code.i64);
    head = (code.block() / blocks % heads).to(code.i64);
    queryCount = code.parameter(options.scoreShape[2], code.i32);
    keyCount = code.parameter(options.scoreShape[3], code.i32);

    addPair(problem.query(), problem.key());
    if (options.isGradient)
      addPair(problem.operands.inputs[0], problem.value()); // dO and V
    else
      addOther(problem.value());
    if (options.bias)
      bias = matrixOf(problem.operands.inputs[options.biasInput()]);
    if (options.dropoutKeys)
      rowKeys = matrixOf(problem.operands.inputs.back());
    for (int kind = 0; options.isGradient && kind < kStatistics; ++kind)
      statistics.push_back(matrixOf(problem.statistic(kind)));
  }

  /// O = W V, summed over the tiles of keys and divided by the softmax's sum at the end.
  void writeResult() {
    Regs start = startOfSoftmax();
    start.append(multiplier.zeros(problem.value().shape[3]));
    Regs state = forEachTile(start, [&](const Scores &scores, Regs now) {
      Regs weights = dropped(scores, advanceSoftmax(scores, now));
      Regs sums = takeSums(now);
      now.append(multiplier.addWeightedRows(sums, weights, others[1].tile));
      return now;
    });
    Regs result = takeSums(state), totals = rowSums(state);
    Regs inverses = {1.0 / totals[0], 1.0 / totals[1]};
    for (auto [position, value] : llvm::enumerate(result))
      value = value * inverses[halfOf(position)];
    if (problem.operands.outputs.size() == 2)
      writeLogSumExp(state, totals);
    multiplier.store(result, matrixOf(problem.operands.outputs[0]), firstOwn);
  }

  /// dQ = scale dS K and dbias = dS.
  void writeQueryGradient() {
    std::array<Regs, kStatistics> rows;
    for (auto [values, matrix] : llvm::zip_equal(rows, statistics))
      for (int half : {0, 1})
        values.push_back(valueAt(matrix, firstOwn + multiplier.rowOf(2 * half)));

    std::optional<HeadMatrix> biasGradient;
    if (hasBiasGradient())
      biasGradient = matrixOf(problem.operands.outputs[3]);
    Regs zeros = multiplier.zeros(problem.query().shape[3]);
    Regs sums = forEachTile(zeros, [&](const Scores &scores, const Regs &before) {
      Regs gradients = differentiate(scores, [&](size_t position, Statistic statistic) {
                         return rows[statistic][halfOf(position)];
                       }).second;
      if (biasGradient)
        for (auto [i, gradient] : llvm::enumerate(gradients))
          biasGradient->elements.storeIf(scores.inside[i],
                                         biasGradient->offsetOf(scores.queries[i], scores.keys[i]),
                                         gradient);
      return multiplier.addWeightedRows(before, throughCap(scores, gradients), others[0].tile);
    });
    multiplier.store(scaled(sums), matrixOf(problem.operands.outputs[0]), firstOwn);
  }

  /// dK = scale dS^T Q and dV = W^T dO, summed over the tiles of queries.
  void writeKeyAndValueGradients() {
    Regs zeros = multiplier.zeros(problem.key().shape[3]);
    size_t keyValues = zeros.size();
    zeros.append(multiplier.zeros(problem.value().shape[3]));
    auto ofKeys = [&](const Regs &all) { return Regs(llvm::ArrayRef(all).take_front(keyValues)); };
    auto ofValues = [&](const Regs &all) {
      return Regs(llvm::ArrayRef(all).drop_front(keyValues));
    };
    Regs sums = forEachTile(zeros, [&](const Scores &scores, const Regs &before) {
      auto [probabilities, gradients] = differentiate(scores, [&](size_t i, Statistic statistic) {
        return valueAt(statistics[statistic], scores.queries[i]);
      });
      Regs after =
          multiplier.addWeightedRows(ofKeys(before), throughCap(scores, gradients), others[0].tile);
      after.append(multiplier.addWeightedRows(ofValues(before), dropped(scores, probabilities),
                                              others[1].tile));
      return after;
    });
    multiplier.store(scaled(ofKeys(sums)), matrixOf(problem.operands.outputs[1]), firstOwn);
    multiplier.store(ofValues(sums), matrixOf(problem.operands.outputs[2]), firstOwn);
  }

private:
  struct Streamed {
    HeadMatrix source;
    Tile tile;
  };

  /// Keys and values may have fewer heads, which the block's shares with its neighbours.
  HeadMatrix matrixOf(const View &view) {
    int64_t sharers = options.scoreShape[1] / view.shape[1];
    return {code, view, batch, sharers == 1 ? head : head / sharers};
  }
  bool hasBiasGradient() const { return problem.operands.outputs.size() == 4; }

  void addOther(const View &view) {
    others.push_back({matrixOf(view), Tile(code, problem.tileRows, view.shape[3])});
  }

  /// Two tensors whose rows meet in dot products.
  void addPair(const View &ofQueries, const View &ofKeys) {
    const View &view = ownsKeys ? ofKeys : ofQueries;
    owns.emplace_back(code, problem.ownRows(), view.shape[3]).fill(matrixOf(view), firstOwn);
    addOther(ownsKeys ? ofQueries : ofKeys);
  }

  /// What lies past the last query is never used, so it may as well be the last one's.
  Reg valueAt(const HeadMatrix &column, const Reg &query) const {
    return column.elements.load(min(query, queryCount - 1).to(code.i64) * column.rowStride);
  }

  void writeLogSumExp(const Regs &largest, const Regs &totals) {
    std::array terms = {matrixOf(problem.statistic(kLargest)),
                        matrixOf(problem.statistic(kLogSum))};
    for (int half : {0, 1}) {
      Reg query = firstOwn + multiplier.rowOf(2 * half);
      code.when((query < queryCount) & (code.thread() % kLanesPerRow == 0), [&] {
        terms[kLargest].elements.store(query.to(code.i64), largest[half]);
        terms[kLogSum].elements.store(query.to(code.i64),
                                      code.map(UnaryKind::Log, {totals[half]}, code.f32, code.f32));
      });
    }
  }

  Regs scaled(Regs values) const {
    for (Reg &value : values)
      value = value * options.scale;
    return values;
  }

  Regs dropped(const Scores &scores, Regs values) const {
    for (auto [value, factor] : llvm::zip(values, scores.kept))
      value = value * factor;
    return values;
  }

  Regs throughCap(const Scores &scores, Regs gradients) const {
    for (auto [gradient, slope] : llvm::zip(gradients, scores.slopes))
      gradient = gradient * slope;
    return gradients;
  }

  Reg exponential(const Reg &x) {
    return code.intrinsic("llvm.nvvm.ex2.approx.ftz", code.f32, {x * std::numbers::log2e});
  }

  /// The bounds are the same for the whole block, as its barriers need.
  Regs forEachTile(const Regs &start, llvm::function_ref<Regs(const Scores &, Regs)> visit) {
    Reg begin = 0, end = ownsKeys ? queryCount : keyCount;
    // How many rows of the other side before and after its own one sees, if not all.
    std::optional<int64_t> before, after;
    if (options.window > 0)
      before = after = options.window - 1;
    if (options.causal)
      (ownsKeys ? before : after) = 0;
    if (before && (ownsKeys || !hasBiasGradient()))
      begin = max(firstOwn - *before, 0);
    if (after && (ownsKeys || !hasBiasGradient()))
      end = min(end, firstOwn + (problem.ownRows() + *after));
    return code.loop(begin, end, problem.tileRows, start, [&](const Reg &first, const Regs &now) {
      code.barrier();
      for (const Streamed &other : others)
        other.tile.fill(other.source, first);
      code.barrier();
      return visit(computeScores(first), now);
    });
  }

  /// S and, for a gradient, dP = dropout(dO V^T). A block that owns keys gets their transposes.
  Scores computeScores(const Reg &firstOther) {
    Scores scores = {.values = scaled(multiplier.dotRows(owns[0], others[0].tile, ownsKeys))};
    for (auto [position, value] : llvm::enumerate(scores.values)) {
      Reg query = firstOwn + multiplier.rowOf(position);
      Reg key = firstOther + multiplier.columnOf(position);
      if (ownsKeys)
        std::swap(query, key);
      Reg inside = (query < queryCount) & (key < keyCount);
      if (options.cap > 0) {
        Reg capped = code.map(UnaryKind::Tanh, {value * (1 / options.cap)}, code.f32, code.f32);
        value = capped * options.cap;
        scores.slopes.push_back(1.0 - capped * capped);
      }
      if (bias)
        value = value + bias->elements.loadIf(inside, bias->offsetOf(query, key));
      Reg seen = options.causal ? inside & (key <= query) : inside;
      if (options.window > 0)
        seen = seen & (query - key < options.window) & (key - query < options.window);
      value = select(seen, value, -kInfinity);
      if (rowKeys)
        scores.kept.push_back(keepFactor(query, key));
      scores.queries.push_back(query);
      scores.keys.push_back(key);
      scores.inside.push_back(inside);
    }
    if (options.isGradient)
      scores.gradients = dropped(scores, multiplier.dotRows(owns[1], others[1].tile, ownsKeys));
    return scores;
  }

  /// `deriveKey` of support/Random.h, against `dropThreshold`.
  Reg keepFactor(const Reg &query, const Reg &key) {
    Reg bits = valueAt(*rowKeys, query) + (key + 1) * kCounterStep;
    bits = (bits ^ bits >> 16) * kMixFirst;
    bits = (bits ^ bits >> 15) * kMixSecond;
    Reg isDropped = (bits ^ bits >> 16).zeroExtended(code.i64) < dropThreshold(options.rate);
    return select(isDropped, 0.0, code.constant(code.f32, 1 / (1 - options.rate)));
  }

  /// A running softmax holds the largest score so far of a lane's two rows, and then sums of terms
  /// relative to that, a pair of this lane's weights, and the result's fragments.
  /// The lowest float stands in for no score, so a row that is masked whole gives zeros.
  static constexpr size_t kFirstSum = 2, kFirstFragment = 4;
  Regs startOfSoftmax() {
    Regs state(kFirstSum, code.constant(code.f32, std::numeric_limits<float>::lowest()));
    state.append(2, code.constant(code.f32, 0));
    return state;
  }

  /// Takes the fragments off a state.
  static Regs takeSums(Regs &state) {
    Regs fragments(llvm::ArrayRef(state).drop_front(kFirstFragment));
    state.truncate(kFirstFragment);
    return fragments;
  }

  /// With m' = max(m, the tile's S), scales every sum by exp(m - m'), and returns the tile's
  /// weights exp(S - m').
  Regs advanceSoftmax(const Scores &scores, Regs &state) {
    // It passes over a NaN, which still reaches the sums.
    auto larger = [&](const Reg &a, const Reg &b) { return code.arithmetic("maxnumf", a, b); };
    Regs largest = {state[0], state[1]}, corrections, weights;
    for (auto [position, score] : llvm::enumerate(scores.values))
      largest[halfOf(position)] = larger(largest[halfOf(position)], score);
    for (int half : {0, 1}) {
      largest[half] = code.reduceLanes(largest[half], kLanesPerRow, larger);
      corrections.push_back(exponential(std::exchange(state[half], largest[half]) - largest[half]));
    }
    for (size_t i = kFirstSum; i < state.size(); ++i)
      state[i] = state[i] * corrections[i >= kFirstFragment ? halfOf(i) : i % 2];
    for (auto [position, score] : llvm::enumerate(scores.values)) {
      weights.push_back(exponential(score - largest[halfOf(position)]));
      Reg &sum = state[kFirstSum + halfOf(position)];
      sum = sum + weights.back();
    }
    return weights;
  }

  Reg sumOfRow(const Reg &partial) {
    return code.reduceLanes(partial, kLanesPerRow,
                            [](const Reg &a, const Reg &b) { return a + b; });
  }

  /// A row's sum is at least one, unless it is masked whole.
  Regs rowSums(const Regs &state) {
    return {max(sumOfRow(state[kFirstSum]), 1.0), max(sumOfRow(state[kFirstSum + 1]), 1.0)};
  }

  /// P = exp(S - largest - logSum), and dS = P (dP - meanGradient).
  std::pair<Regs, Regs> differentiate(const Scores &scores,
                                      llvm::function_ref<Reg(size_t, Statistic)> statistic) {
    Regs probabilities, gradients;
    for (auto [i, score] : llvm::enumerate(scores.values)) {
      probabilities.push_back(exponential(score - statistic(i, kLargest) - statistic(i, kLogSum)));
      gradients.push_back(probabilities[i] * (scores.gradients[i] - statistic(i, kMeanGradient)));
    }
    return {probabilities, gradients};
  }

  Code &code;
  const Problem &problem;
  const fusion::AttentionOptions &options;
  bool ownsKeys;
  Multiplier multiplier;
  Reg batch, head, firstOwn, queryCount, keyCount;
  /// First what gives the scores, then the values or what gives the probabilities' gradient.
  llvm::SmallVector<Tile, 2> owns;
  llvm::SmallVector<Streamed, 2> others;
  std::optional<HeadMatrix> bias, rowKeys;
  llvm::SmallVector<HeadMatrix, kStatistics> statistics;
};

} // namespace

Status writeOwnAttention(StepWriter &step, mlir::Operation *op, Operands operands,
                         Precision precision) {
  // What a block can have on every card since sm_80.
  constexpr int64_t kMostSharedBytes = 99 << 10;
  bool keepsF32 = precision != Precision::Tf32 && operands.inputs[0].element.isF32();
  Problem problem = {fusion::AttentionOptions::of(op), operands, keepsF32, 4, 32};
  while (problem.sharedBytes() > kMostSharedBytes) {
    if (problem.ownRows() > problem.tileRows && problem.warps > 1)
      problem.warps /= 2;
    else if (problem.tileRows > kFragmentColumns)
      problem.tileRows /= 2;
    else
      return badInput("heads this wide do not fit a GPU's shared memory; up to 512 do");
  }

  fusion::Sizes scores = problem.options.scoreShape;
  auto launch = [&](llvm::StringRef kind, bool ownsKeys, void (Block::*write)()) {
    int64_t blocks = scores[0] * scores[1] * divideUp(scores[ownsKeys ? 3 : 2], problem.ownRows());
    step.launch(kind, blocks, problem.warps * kWarpSize,
                [&](Code &code) { (Block(code, problem, ownsKeys).*write)(); });
  };
  if (!problem.options.isGradient) {
    launch("attention", false, &Block::writeResult);
    return {};
  }
  if (View &mean = operands.inputs[fusion::AttentionOptions::kMeanGradientInput];
      llvm::cast<AttentionGradOp>(op).getOutput())
    mean = writeRowProducts(step, operands.inputs[0], mean);
  // The kernels give the keys' and values' gradients for each head of queries.
  llvm::SmallVector<std::pair<View, View>> sums;
  for (View &gradient : llvm::MutableArrayRef(operands.outputs).slice(1, 2))
    if (Shape shape = gradient.shape; std::exchange(shape[1], scores[1]) != scores[1]) {
      View parts = step.temporary(mlir::Float32Type::get(op->getContext()), shape);
      sums.emplace_back(parts, std::exchange(gradient, parts));
    }
  launch("query_gradient", false, &Block::writeQueryGradient);
  launch("key_gradient", true, &Block::writeKeyAndValueGradients);
  for (const auto &[parts, sum] : sums)
    writeHeadSums(step, parts, sum);
  return {};
}

} // namespace neb::cuda
