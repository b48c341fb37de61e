#include "frontends/onnx/SharedGuess.h"

#include <llvm/ADT/StringExtras.h>

#include <cstring>

namespace neb::onnx_import {
namespace {

/// PyTorch's name for a weight that it transposed while exporting, as in `onnx::MatMul_31`.
constexpr llvm::StringLiteral kFoldedPrefix = "onnx::";

/// Whether all elements are equal, as in a matrix that starts at zero.
Result<bool> isFill(const StoredTensor &tensor) {
  std::optional<uint32_t> first;
  bool allEqual = true;
  auto compare = [&](std::span<const std::byte> piece) -> Status {
    for (size_t offset = 0; allEqual && offset < piece.size(); offset += sizeof(uint32_t)) {
      uint32_t bits = 0;
      std::memcpy(&bits, &piece[offset], sizeof bits);
      first = first.value_or(bits);
      allEqual = first == bits;
    }
    return {};
  };
  NEB_TRY(tensor.stream(tensor.spec().elements(), compare));
  return allEqual;
}

/// `layers.3.query.weight` becomes `layers.#.query.weight`.
std::string withoutLayerNumbers(llvm::StringRef name) {
  llvm::SmallVector<llvm::StringRef> parts;
  name.split(parts, '.');
  for (llvm::StringRef &part : parts)
    if (llvm::all_of(part, llvm::isDigit))
      part = "#";
  return llvm::join(parts, ".");
}

/// What is added to the product with each weight, by the weight's name.
llvm::StringMap<std::string> findBiases(const onnx::GraphProto &graph) {
  llvm::StringMap<std::string> weightOfProduct, biases;
  for (const onnx::NodeProto &node : graph.node()) {
    if (node.input_size() != 2 || node.output_size() != 1)
      continue;
    if (node.op_type() == "MatMul")
      weightOfProduct[node.output(0)] = node.input(1);
    if (node.op_type() == "Add")
      for (int side : {0, 1})
        if (auto found = weightOfProduct.find(node.input(side)); found != weightOfProduct.end())
          biases[found->second] = node.input(1 - side);
  }
  return biases;
}

/// Whether the group is one matrix in each layer of a stack that was made by copying a layer, as
/// PyTorch's `TransformerEncoder` is. A layer that runs twice has only one name for each weight.
/// A folded weight has lost its name, but its bias has not.
bool isOfCopiedLayers(const SharedInitializer &group, const llvm::StringMap<std::string> &biases) {
  auto ownName = [&](const std::string &name) {
    return llvm::StringRef(name).starts_with(kFoldedPrefix) ? biases.lookup(name) : name;
  };
  std::string first = ownName(group.name);
  return llvm::all_of(group.aliases, [&](const std::string &alias) {
    std::string other = ownName(alias);
    return other != first && withoutLayerNumbers(other) == withoutLayerNumbers(first);
  });
}

} // namespace

Result<std::vector<SharedInitializer>> findShared(const onnx::GraphProto &graph,
                                                  llvm::ArrayRef<OnnxVariable> variables,
                                                  const llvm::StringMap<StoredTensor> &tensors) {
  llvm::StringMap<std::vector<std::string>> aliases;
  llvm::StringMap<size_t> uses;
  for (const onnx::NodeProto &node : graph.node()) {
    if (node.op_type() == "Identity" && node.input_size() == 1 && node.output_size() == 1)
      aliases[node.input(0)].push_back(node.output(0));
    for (const std::string &input : node.input())
      ++uses[input];
  }
  llvm::StringMap<std::string> biases = findBiases(graph);
  std::vector<SharedInitializer> groups;
  for (const OnnxVariable &variable : variables) {
    // A weight whose only use is one `Identity` is renamed, not shared.
    if (!variable.isWeight || !aliases.contains(variable.name) || uses[variable.name] < 2)
      continue;
    SharedInitializer group{variable.name, aliases[variable.name]};
    // Fresh biases and norms are always equal, and matrices seldom by chance.
    bool isMatrix = llvm::count_if(variable.spec.shape, [](int64_t size) { return size > 1; }) > 1;
    if (isMatrix && !isOfCopiedLayers(group, biases)) {
      NEB_ASSIGN(bool filled, isFill(tensors.at(variable.name)));
      group.looksTied = !filled;
    }
    groups.push_back(std::move(group));
  }
  return groups;
}

} // namespace neb::onnx_import
