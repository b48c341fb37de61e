// These kernels do not use `Decompose.h`, so that each can be tested against the other.

#include "ir/semantics/Kernels.h"
#include "support/Random.h"

#include <cfloat>
#include <cmath>
#include <numbers>
#include <numeric>

namespace neb::kernels {
namespace {

using Row = std::span<double>;
using ConstRow = std::span<const double>;

/// The run of the last axis at `index` among all such runs.
template <typename T>
auto rowOf(T &tensor, int64_t index) {
  int64_t width = tensor.shape().back();
  return std::span(tensor.reals).subspan(index * width, width);
}

int64_t countRows(const Tensor &tensor) {
  return mlir::ShapedType::getNumElements(tensor.shape().drop_back());
}

double dot(ConstRow a, ConstRow b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

void addScaled(Row target, double factor, ConstRow source) {
  for (size_t i = 0; i < target.size(); ++i)
    target[i] += factor * source[i];
}

double largestOf(ConstRow row) {
  return std::accumulate(row.begin(), row.end(), -std::numeric_limits<double>::max(),
                         [](double a, double b) { return std::max(a, b); });
}

double sumOfPowers(ConstRow row, double shift) {
  return std::accumulate(row.begin(), row.end(), 0.0,
                         [&](double total, double x) { return total + std::exp(x - shift); });
}

void softmax(Row row) {
  double largest = largestOf(row), total = sumOfPowers(row, largest);
  for (double &x : row)
    x = total == 0 ? 0 : std::exp(x - largest) / total;
}

/// x = scale x / sqrt(mean(x^2) + epsilon)
void normalize(Row row, double epsilon, const Tensor &scale) {
  double factor = 1 / std::sqrt(dot(row, row) / row.size() + epsilon);
  for (auto [x, weight] : llvm::zip(row, scale.reals))
    x *= factor * weight;
}

/// What dropout multiplies the element at `index` by.
double dropoutFactor(const Tensor &keys, Index index, double rate, uint32_t stream) {
  uint32_t key = deriveKey(keys.integers[index.front()], stream);
  for (int64_t counter : index.drop_front())
    key = deriveKey(key, counter);
  return key < dropThreshold(rate) ? 0 : 1 / (1 - rate);
}

/// What one query attends to.
struct Attended {
  int64_t query;    ///< The query's row.
  int64_t firstKey; ///< The row of the first key and value that its head sees.
  std::vector<double> probabilities;
  std::vector<double> dropout;
  std::vector<double> slopes;    ///< Of each score, by its product.
  double largest = 0, total = 0; ///< Of the scores, and of their powers less that.
};

template <typename Op>
void forEachQuery(Op op, Frame frame, llvm::function_ref<void(const Attended &)> visit) {
  const Tensor &query = frame[op.getQuery()], &key = frame[op.getKey()];
  int64_t keys = key.shape()[2];
  forEachIndex(query.shape().drop_back(), [&](Index index, int64_t row) {
    int64_t head = row / query.shape()[2], sharers = query.shape()[1] / key.shape()[1];
    Attended seen{row, head / sharers * keys, std::vector(keys, 0.0), std::vector(keys, 1.0),
                  std::vector(keys, op.getScale())};
    for (int64_t k = 0; k < keys; ++k) {
      double &score = seen.probabilities[k];
      score = op.getScale() * dot(rowOf(query, row), rowOf(key, seen.firstKey + k));
      if (double cap = op.getCap(); cap > 0) {
        seen.slopes[k] /= std::pow(std::cosh(score / cap), 2);
        score = cap * std::tanh(score / cap);
      }
      if (op.getBias())
        score += frame[op.getBias()].reals[row * keys + k];
      if ((op.getCausal() && k > index[2]) ||
          (op.getWindow() > 0 && std::abs(k - index[2]) >= op.getWindow()))
        score = -HUGE_VAL;
      if (op.getDropoutKeys())
        seen.dropout[k] =
            dropoutFactor(frame[op.getDropoutKeys()], {index[0], index[1], index[2], k},
                          op.getRate(), op.getStream());
    }
    seen.largest = std::max<double>(largestOf(seen.probabilities), -FLT_MAX);
    seen.total = sumOfPowers(seen.probabilities, seen.largest);
    softmax(seen.probabilities);
    visit(seen);
  });
}

} // namespace

void run(GeluOp op, Frame frame) {
  using namespace std::numbers;
  frame.result() = frame[op.getInput()];
  for (double &x : frame.result().reals)
    x *= 0.5 + 0.5 * (op.getApproximate()
                          ? std::tanh(sqrt2 * inv_sqrtpi * (x + 0.044715 * x * x * x))
                          : std::erf(x / sqrt2));
}

void run(SiluOp op, Frame frame) {
  frame.result() = frame[op.getInput()];
  for (double &x : frame.result().reals)
    x /= 1 + std::exp(-x);
}

void run(SoftmaxOp op, Frame frame) {
  Tensor &result = frame.result() = frame[op.getInput()];
  for (int64_t i = 0; i < countRows(result); ++i)
    softmax(rowOf(result, i));
}

void run(LayerNormOp op, Frame frame) {
  Tensor &result = frame.result() = frame[op.getInput()];
  for (int64_t i = 0; i < countRows(result); ++i) {
    Row row = rowOf(result, i);
    double mean = std::accumulate(row.begin(), row.end(), 0.0) / row.size();
    for (double &x : row)
      x -= mean;
    normalize(row, op.getEpsilon(), frame[op.getScale()]);
    addScaled(row, 1, frame[op.getBias()].reals);
  }
}

void run(RmsNormOp op, Frame frame) {
  Tensor &result = frame.result() = frame[op.getInput()];
  for (int64_t i = 0; i < countRows(result); ++i)
    normalize(rowOf(result, i), op.getEpsilon(), frame[op.getScale()]);
}

/// loss = log(sum(exp(logits))) - logits[label], with the largest logit taken out of both terms.
void run(CrossEntropyOp op, Frame frame) {
  for (auto [i, label] : llvm::enumerate(frame[op.getLabels()].integers)) {
    if (label < 0)
      continue;
    ConstRow logits = rowOf(frame[op.getLogits()], i);
    double largest = largestOf(logits);
    double picked = label < std::ssize(logits) ? logits[label] - largest : 0;
    frame.result().reals[i] = std::log(sumOfPowers(logits, largest)) - picked;
  }
}

void run(DropoutOp op, Frame frame) {
  const Tensor &input = frame[op.getInput()], &keys = frame[op.getKeys()];
  forEachIndex(input.shape(), [&](Index index, int64_t i) {
    double factor = dropoutFactor(keys, index, op.getRate(), op.getStream());
    frame.result().reals[i] = factor == 0 ? 0 : factor * input.reals[i];
  });
}

void run(RotaryOp op, Frame frame) {
  ConstRow x = frame[op.getInput()].reals, cos = frame[op.getCos()].reals;
  ConstRow sin = frame[op.getSin()].reals;
  size_t half = shapeOf(op).back() / 2;
  for (auto [i, y] : llvm::enumerate(frame.result().reals)) {
    bool isFirst = i / half % 2 == 0;
    size_t other = isFirst ? i + half : i - half;
    double across = x[other] * (op.getTransposed() ? -sin[other] : sin[i]);
    y = x[i] * cos[i] + (isFirst ? -across : across);
  }
}

void run(AttentionOp op, Frame frame) {
  forEachQuery(op, frame, [&](const Attended &seen) {
    for (auto [k, probability] : llvm::enumerate(seen.probabilities))
      addScaled(rowOf(frame.result(), seen.query), probability * seen.dropout[k],
                rowOf(frame[op.getValue()], seen.firstKey + k));
    if (op.getLogSumExp()) {
      Row terms = frame.result(1).reals;
      terms[seen.query] = seen.largest;
      terms[terms.size() / 2 + seen.query] = std::log(std::max(seen.total, 1.0));
    }
  });
}

/// For one query q with probabilities p, dropout factors f and the result's gradient g, and each
/// key k with its value v: dp = f (g . v) and ds = p (dp - sum(p dp)). Then dq += slope ds k,
/// dk += slope ds q, dv += p f g and dbias = ds.
void run(AttentionGradOp op, Frame frame) {
  const Tensor &query = frame[op.getQuery()], &key = frame[op.getKey()];
  forEachQuery(op, frame, [&](const Attended &seen) {
    ConstRow gradient = rowOf(frame[op.getGradient()], seen.query);
    std::vector<double> ofProbabilities = seen.dropout;
    for (auto [k, each] : llvm::enumerate(ofProbabilities))
      each *= dot(gradient, rowOf(frame[op.getValue()], seen.firstKey + k));
    double expected = op.getMeanGradient() ? frame[op.getMeanGradient()].reals[seen.query]
                                           : dot(ofProbabilities, seen.probabilities);

    for (auto [k, probability] : llvm::enumerate(seen.probabilities)) {
      int64_t ownRow =
          k + (op.getOutput() ? seen.firstKey : seen.query / query.shape()[2] * key.shape()[2]);
      double ofScore = probability * (ofProbabilities[k] - expected);
      double ofProduct = ofScore * seen.slopes[k];
      addScaled(rowOf(frame.result(0), seen.query), ofProduct, rowOf(key, seen.firstKey + k));
      addScaled(rowOf(frame.result(1), ownRow), ofProduct, rowOf(query, seen.query));
      addScaled(rowOf(frame.result(2), ownRow), probability * seen.dropout[k], gradient);
      if (op.getBiasGradient())
        rowOf(frame.result(3), seen.query)[k] = ofScore;
    }
  });
}

} // namespace neb::kernels
