#include "frontends/onnx/WeightGuess.h"

#include "frontends/onnx/Nodes.h"

#include <llvm/ADT/StringSwitch.h>

#include <cmath>

namespace neb::onnx_import {
namespace {

/// What bf16 storage may add to a value near one, a few times over.
constexpr double kTableTolerance = 0.02;
/// So many leading values tell a trained or random weight from a pattern.
constexpr int64_t kGlance = 64;

/// How many of a node's leading inputs are data. The rest are shapes, bounds, rates or statistics.
int countDataInputs(const onnx::NodeProto &node) {
  return llvm::StringSwitch<int>(node.op_type())
      .Cases({"Shape", "Size", "Range", "OneHot", "EyeLike", "NonZero", "ArgMax", "ArgMin"}, 0)
      .Cases({"Bernoulli", "Multinomial", "RandomUniformLike"}, 0)
      .Cases({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}, 0)
      .Cases({"CastLike", "Clip", "Dropout", "Pad", "Pow", "RotaryEmbedding"}, 1)
      .Cases({"NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}, 1)
      .Cases({"Attention", "BatchNormalization"}, 3)
      .Default(node.input_size());
}

/// The values from which data flows to an output.
llvm::StringSet<> findReachedByGradient(const onnx::GraphProto &graph) {
  llvm::StringSet<> reached;
  for (const onnx::ValueInfoProto &output : graph.output())
    reached.insert(output.name());
  for (const onnx::NodeProto &node : llvm::reverse(graph.node())) {
    if (llvm::none_of(node.output(), [&](const auto &name) { return reached.contains(name); }))
      continue;
    for (int i = 0; i < std::min(countDataInputs(node), node.input_size()); ++i)
      reached.insert(node.input(i));
    collectCaptures(node, reached);
  }
  return reached;
}

/// The values that serve as a layer's matrix, bias or slope. Only these may train with a single
/// element, as the bias of a regression head does; any other is a scale or an epsilon.
llvm::StringSet<> findLayerOperands(const onnx::GraphProto &graph) {
  llvm::StringSet<> operands, products;
  for (const onnx::NodeProto &node : graph.node()) {
    bool isProduct = node.op_type() == "MatMul" || node.op_type() == "Gemm";
    bool addsBias = node.op_type() == "Add" && llvm::any_of(node.input(), [&](const auto &name) {
                      return products.contains(name);
                    });
    if (isProduct || addsBias || node.op_type() == "PRelu")
      operands.insert_range(node.input());
    if (isProduct)
      products.insert_range(node.output());
  }
  for (const onnx::NodeProto &node : llvm::reverse(graph.node()))
    if ((node.op_type() == "Identity" || node.op_type() == "Transpose") &&
        node.output_size() == 1 && operands.contains(node.output(0)))
      operands.insert_range(node.input());
  return operands;
}

/// The values that some node computes with, rather than only choosing between them and others.
llvm::StringSet<> findComputedWith(const onnx::GraphProto &graph) {
  llvm::StringSet<> names;
  for (const onnx::NodeProto &node : graph.node()) {
    if (!llvm::is_contained({"Where", "Max", "Min"}, node.op_type()))
      names.insert_range(node.input());
    collectCaptures(node, names);
  }
  return names;
}

/// A tensor that cannot be read is reported when it is imported or streamed.
std::vector<double> peek(const StoredTensor &tensor, int64_t count) {
  return tensor.leadingValues(count).value_or(std::vector<double>());
}

/// Rotary frequencies and ALiBi's slopes: a positive vector that falls geometrically.
bool isFrequencyTable(const StoredTensor &tensor) {
  const TensorSpec &spec = tensor.spec();
  if (!llvm::is_contained(spec.shape, spec.elements()))
    return false;
  std::vector<double> values = peek(tensor, spec.elements());
  return values.size() >= 3 && values.back() > 0 &&
         std::ranges::adjacent_find(values, std::less_equal()) == values.end() &&
         std::abs(values[0] * values[2] / (values[1] * values[1]) - 1) < kTableTolerance;
}

/// Sines and cosines of the row's index. The first three rows obey the double-angle formulas.
bool isSinusoidTable(const StoredTensor &tensor) {
  if (tensor.spec().shape.size() < 2)
    return false;
  size_t width = tensor.spec().shape.back();
  std::vector<double> values = peek(tensor, 3 * width);
  if (values.size() < 3 * width)
    return false;
  bool turns = false;
  for (size_t column = 0; column < width; ++column) {
    double first = values[column], once = values[width + column];
    double twice = values[2 * width + column], square = once * once;
    double error =
        first == 1 ? twice - (2 * square - 1) : twice * twice - 4 * square * (1 - square);
    if ((first != 0 && first != 1) || std::abs(error) > kTableTolerance)
      return false;
    turns |= square > 0.25 && square < 0.75;
  }
  return turns;
}

} // namespace

bool isMask(const StoredTensor &tensor) {
  auto blocks = [](double value) { return value <= -1e4; };
  auto fits = [&](double value) { return value == 0 || value == 1 || blocks(value); };
  const TensorSpec &spec = tensor.spec();
  if (!llvm::all_of(peek(tensor, kGlance), fits))
    return false;

  int64_t zeros = 0, ones = 0, blocked = 0;
  constexpr int64_t kLongLook = int64_t{1} << 20;
  std::vector<double> values = peek(tensor, kLongLook);
  for (double value : values) {
    zeros += value == 0;
    ones += value == 1;
    blocked += blocks(value);
  }
  if (zeros + ones + blocked != std::ssize(values))
    return false;
  // Fresh weights may be all zeros, all ones or an identity matrix, which has a one in each row.
  return blocked > 0 ||
         (spec.shape.size() >= 2 && zeros > 0 && ones > std::ssize(values) / spec.shape.back() + 1);
}

llvm::StringSet<> guessWeights(const onnx::GraphProto &graph,
                               const llvm::StringMap<StoredTensor> &tensors) {
  llvm::StringSet<> reached = findReachedByGradient(graph);
  llvm::StringSet<> layerOperands = findLayerOperands(graph);
  llvm::StringSet<> computedWith = findComputedWith(graph);
  llvm::StringSet<> weights;
  for (const auto &[name, tensor] : tensors) {
    const TensorSpec &spec = tensor.spec();
    if (!isFloat(spec.dtype) || spec.shape.empty() || spec.elements() == 0 ||
        !reached.contains(name) || (spec.elements() == 1 && !layerOperands.contains(name)))
      continue;
    // Constant folding turns `zeros_like` into an initializer.
    bool isFill = !computedWith.contains(name) && llvm::all_equal(peek(tensor, kGlance));
    if (!isFill && !isMask(tensor) && !isFrequencyTable(tensor) && !isSinusoidTable(tensor))
      weights.insert(name);
  }
  return weights;
}

} // namespace neb::onnx_import
