#include "frontends/onnx/Initializers.h"

#include "frontends/onnx/SharedGuess.h"
#include "frontends/onnx/Sources.h"
#include "frontends/onnx/WeightGuess.h"

namespace neb::onnx_import {
namespace {

constexpr const char *kWeightsKey = "nebula.weights";
constexpr const char *kFrozenWeightsKey = "nebula.frozen_weights";
constexpr const char *kFreshWeightsKey = "nebula.fresh_weights";
constexpr const char *kHeadWeightsKey = "nebula.head_weights";
constexpr const char *kPaddingRowsKey = "nebula.padding_rows";

/// Shapes, axes, bounds and position ids must be constants in order to fold.
constexpr int64_t kMostInlineIntegers = 8192;
constexpr int64_t kMostInlineFloats = 8;
/// A stored causal mask must be a constant in order to be recognised.
constexpr int64_t kMostInlineMaskElements = int64_t{2048} * 2048;

using Names = std::vector<std::string>;

Result<llvm::StringSet<>> checkWeights(const llvm::StringMap<StoredTensor> &tensors,
                                       const Names &names, const char *key) {
  llvm::StringSet<> weights;
  for (const std::string &name : names) {
    auto found = tensors.find(name);
    if (found == tensors.end() || !isFloat(found->second.spec().dtype))
      return badInput("the metadata {} lists \"{}\", which is not a float initializer", key, name);
    weights.insert(name);
  }
  return weights;
}

bool isConstantInIR(const StoredTensor &tensor) {
  int64_t elements = tensor.spec().elements();
  return elements <= (isFloat(tensor.spec().dtype) ? kMostInlineFloats : kMostInlineIntegers) ||
         (elements <= kMostInlineMaskElements && isMask(tensor));
}

} // namespace

Result<Initializers> Initializers::classify(const ModelFile &file,
                                            const CheckpointPlace &checkpoint) {
  if (file.graph().sparse_initializer_size() > 0)
    return badInput("sparse initializers are not supported; store them dense");
  Initializers result;
  NEB_ASSIGN(llvm::StringMap<WeightSource> sources, readSources(file, checkpoint));
  for (const onnx::TensorProto &proto : file.graph().initializer()) {
    Result<StoredTensor> tensor =
        StoredTensor::describe(file, proto, !sources.contains(proto.name()));
    if (!tensor)
      return badInput("initializer \"{}\": {}", proto.name(), tensor.error().message);
    if (proto.name().empty() || !result.tensors.try_emplace(proto.name(), *tensor).second)
      return badInput("the initializer name \"{}\" is empty or used twice", proto.name());
  }

  NEB_ASSIGN(auto declared, readMetadata<Names>(file, kWeightsKey));
  NEB_ASSIGN(auto weights, declared ? checkWeights(result.tensors, *declared, kWeightsKey)
                                    : guessWeights(file.graph(), result.tensors));
  NEB_ASSIGN(auto held, readMetadata<Names>(file, kFrozenWeightsKey));
  NEB_ASSIGN(auto frozen, checkWeights(result.tensors, held.value_or(Names()), kFrozenWeightsKey));
  NEB_ASSIGN(auto fresh, readMetadata<Names>(file, kFreshWeightsKey));
  NEB_ASSIGN(auto head, readMetadata<Names>(file, kHeadWeightsKey));
  for (const onnx::TensorProto &proto : file.graph().initializer()) {
    const StoredTensor &tensor = *result.findTensor(proto.name());
    bool isFrozen = frozen.contains(proto.name());
    bool isWeight = isFrozen || weights.contains(proto.name());
    bool isFresh = fresh && llvm::is_contained(*fresh, proto.name());
    bool isHead = head && llvm::is_contained(*head, proto.name());
    auto source = sources.find(proto.name());
    if (isWeight || source != sources.end() || !isConstantInIR(tensor))
      result.addVariable({proto.name(), tensor.spec(), isWeight, isFresh, std::nullopt, isFrozen,
                          isHead, tensor.fileType(),
                          source == sources.end() ? std::nullopt : std::optional(source->second)});
  }
  NEB_TRY(result.readPaddingRows(file));
  if (!declared) {
    NEB_ASSIGN(result.sharedList, findShared(file.graph(), result.variableList, result.tensors));
  }
  return result;
}

void Initializers::addVariable(OnnxVariable variable) {
  variableIndex[variable.name] = variableList.size();
  variableList.push_back(std::move(variable));
}

Status Initializers::readPaddingRows(const ModelFile &file) {
  using Rows = std::map<std::string, int64_t>;
  NEB_ASSIGN(std::optional<Rows> rows, readMetadata<Rows>(file, kPaddingRowsKey));
  for (const auto &[name, row] : rows.value_or(Rows())) {
    const OnnxVariable *table = findVariable(name);
    if (!table || table->spec.shape.empty() || row < 0 || row >= table->spec.shape.front())
      return badInput("the metadata {} names row {} of \"{}\", but there is no such row",
                      kPaddingRowsKey, row, name);
    variableList[variableIndex[name]].paddingRow = row;
  }
  return {};
}

void Initializers::settleShared(llvm::function_ref<bool(const SharedInitializer &)> isTied) {
  for (const SharedInitializer &shared : std::exchange(sharedList, {})) {
    if (isTied(shared))
      continue;
    for (const std::string &alias : shared.aliases) {
      OnnxVariable copy = *findVariable(shared.name);
      copy.name = alias;
      if (tensors.try_emplace(alias, *findTensor(shared.name)).second)
        addVariable(std::move(copy));
    }
  }
}

const StoredTensor *Initializers::findTensor(llvm::StringRef name) const {
  auto found = tensors.find(name);
  return found == tensors.end() ? nullptr : &found->second;
}

const OnnxVariable *Initializers::findVariable(llvm::StringRef name) const {
  auto found = variableIndex.find(name);
  return found == variableIndex.end() ? nullptr : &variableList[found->second];
}

} // namespace neb::onnx_import
