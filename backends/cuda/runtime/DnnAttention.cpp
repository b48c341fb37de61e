// cuDNN finds attention by its pattern. So the ops, their order and even a multiplication by one
// are as NVIDIA's cudnn-frontend writes them, and a tidier graph would be refused. The names are
// those of compiler/Attention.cpp.
#include "backends/cuda/runtime/DnnAttention.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace neb::cuda {
namespace {

using namespace api::dnn;
using Form = format::AttentionForm;
using Tensor = DnnGraph::Tensor;

class AttentionWriter {
public:
  AttentionWriter(DnnGraph &graph, const Form &form) : graph(graph), form(form) {
    for (const Form::Tensor &tensor : form.tensors()) {
      DnnGraph::Sizes shape, strides;
      std::ranges::copy(tensor.shape(), shape.begin());
      std::ranges::copy(tensor.strides(), strides.begin());
      // These are given as the right-hand sides that they are.
      if (tensor.role() == Form::KEY || (tensor.role() == Form::VALUE && form.is_gradient())) {
        std::swap(shape[2], shape[3]);
        std::swap(strides[2], strides[3]);
      }
      given[tensor.role()] = graph.given(tensor.role() < Form::BIAS ? kBf16 : kF32, shape, strides);
    }
  }

  /// O = softmax(S) V, and the log-sum-exp of S.
  void writeResult() {
    Tensor scores = masked(computeScores());
    Tensor largest = graph.reduce(kMax, scores, valueForEachQuery());
    Tensor powers = graph.map(kExp, {graph.map(kSub, {scores, largest})});
    Tensor total = graph.reduce(kSum, powers, valueForEachQuery());
    if (given.contains(Form::LOG_SUM_EXP))
      graph.map(kAdd, {largest, graph.map(kLog, {total})}, given[Form::LOG_SUM_EXP]);
    Tensor probabilities = graph.map(kDiv, {powers, total}, graph.inner(kBf16, scores.shape));
    graph.multiply(probabilities, given[Form::VALUE], given[Form::RESULT]);
  }

  /// With dQ as one plain product, cuDNN keeps dS in its workspace, and so needs no atomic sums.
  void writeGradients() {
    const Tensor &gradient = given[Form::GRADIENT];
    Tensor sums =
        graph.reduce(kSum, graph.map(kMul, {gradient, given[Form::RESULT]}), valueForEachQuery());
    Tensor mean = graph.map(kMul, {sums, graph.number(1)}, given[Form::MEAN_GRADIENT]);

    Tensor probabilities =
        graph.map(kExp, {masked(graph.map(kSub, {computeScores(), given[Form::LOG_SUM_EXP]}))});
    sumOverQueries(probabilities, gradient, given[Form::VALUE_GRADIENT]);

    Tensor ofScores = graph.map(kSub, {graph.multiply(gradient, given[Form::VALUE]), mean});
    ofScores = graph.map(kMul, {ofScores, probabilities});
    if (capped) {
      // 1 - tanh^2, where no number may be a first operand.
      Tensor lost = graph.map(kMul, {graph.map(kMul, {*capped, *capped}), graph.number(-1)});
      ofScores = graph.map(kMul, {ofScores, graph.map(kAdd, {lost, graph.number(1)})});
    }
    ofScores = graph.map(kMul, {ofScores, graph.number(form.scale())});
    sumOverQueries(ofScores, given[Form::QUERY], given[Form::KEY_GRADIENT]);
    graph.multiply(ofScores, graph.transposed(given[Form::KEY], kF32), given[Form::QUERY_GRADIENT]);
  }

private:
  Tensor valueForEachQuery() {
    DnnGraph::Sizes shape = given[Form::QUERY].shape;
    shape[3] = 1;
    return graph.inner(kF32, shape);
  }

  /// S = cap(scale Q K^T) + bias.
  Tensor computeScores() {
    Tensor scores = graph.multiply(given[Form::QUERY], given[Form::KEY]);
    scores = graph.map(kMul, {scores, graph.number(form.scale())});
    if (form.cap() > 0) {
      capped = graph.map(kTanh, {graph.map(kMul, {scores, graph.number(1 / form.cap())})});
      scores = graph.map(kMul, {*capped, graph.number(form.cap())});
    }
    return given.contains(Form::BIAS) ? graph.map(kAdd, {scores, given[Form::BIAS]}) : scores;
  }

  Tensor masked(Tensor scores) {
    auto hideUnless = [&](int comparison, const Tensor &lhs, const Tensor &rhs) {
      Tensor seen = graph.map(comparison, {lhs, rhs}, graph.inner(kBool, scores.shape));
      scores = graph.map(kSelect, {scores, graph.number(-INFINITY), seen});
    };
    if (form.causal()) {
      Tensor query = graph.indexAlong(2, scores);
      hideUnless(kAtLeast, query, graph.indexAlong(3, scores));
    }
    if (form.window() > 0) {
      Tensor query = graph.indexAlong(2, scores), key = graph.indexAlong(3, scores);
      Tensor end =
          graph.map(kAdd, {key, graph.integer(form.window())}, graph.inner(kI32, scores.shape));
      hideUnless(kGreater, end, query);
    }
    return scores;
  }

  /// `result` = `weights`^T `rows`, summed over the heads that share each of its own.
  void sumOverQueries(const Tensor &weights, const Tensor &rows, const Tensor &result) {
    Tensor byKey = graph.transposed(weights, kBf16);
    DnnGraph::Sizes shape = result.shape;
    if (std::exchange(shape[1], rows.shape[1]) == rows.shape[1])
      graph.multiply(byKey, rows, result);
    else
      graph.reduce(kSum, graph.multiply(byKey, rows, graph.inner(kBf16, shape)), result);
  }

  DnnGraph &graph;
  const Form &form;
  std::map<Form::Role, Tensor> given;
  std::optional<Tensor> capped; ///< tanh(scale Q K^T / cap)
};

} // namespace

bool isSound(const Form &form) {
  auto hasAxes = [](const Form::Tensor &tensor) {
    return tensor.shape_size() == 4 && tensor.strides_size() == 4;
  };
  for (int role = 0; role <= (form.is_gradient() ? Form::Role_MAX : Form::RESULT); ++role)
    if (role != Form::BIAS && std::ranges::count(form.tensors(), role, &Form::Tensor::role) != 1)
      return false;
  return std::ranges::all_of(form.tensors(), hasAxes);
}

Result<std::unique_ptr<DnnGraph>> compileAttention(const DnnTarget &target, const Form &form) {
  constexpr size_t kLastVersionWithWholeTiles = 91500;
  if (form.is_gradient() && target.dnn.cudnnGetVersion() <= kLastVersionWithWholeTiles &&
      std::ranges::find(form.tensors(), Form::KEY, &Form::Tensor::role)->shape(2) % 128 != 0)
    return systemFailure("before 9.15.1 it needs a length that is a multiple of 128");
  auto graph = std::make_unique<DnnGraph>(target);
  AttentionWriter writer(*graph, form);
  form.is_gradient() ? writer.writeGradients() : writer.writeResult();
  NEB_TRY(graph->compile(form.workspace_bytes()));
  return graph;
}

} // namespace neb::cuda
