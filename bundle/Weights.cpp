#include "bundle/Weights.h"

#include "runtime/format/Fetched.h"
#include "support/Random.h"
#include "support/Safetensors.h"
#include "support/Sha256.h"
#include "support/svd/TruncatedSvd.h"

#include <llvm/ADT/StringSet.h>

using namespace mlir;

namespace neb::bundle {
namespace {

uint32_t keyOf(VariableOp variable, uint64_t seed) {
  // Steps count from 1, so no row shares this key.
  uint32_t key = rowKey(seed, /*step=*/0, /*row=*/0);
  for (unsigned char letter : variable.getKey())
    key = deriveKey(key, letter);
  return key;
}

/// Values in [-bound, bound) that depend on nothing but the seed and the variable's name.
std::vector<float> drawUniform(VariableOp variable, uint64_t seed, double bound) {
  uint32_t key = keyOf(variable, seed);
  std::vector<float> values(variable.getTensorType().getNumElements());
  for (auto [index, value] : llvm::enumerate(values))
    value = static_cast<float>(bound * deriveKey(key, index) * 0x1p-31 - bound);
  return values;
}

/// Its type in a bundle. What is narrower in the model's file is widened only when it is loaded.
TensorSpec storedSpec(VariableOp variable) {
  RankedTensorType type = variable.getTensorType();
  return specOf(type.getElementType().isF32() && variable.getFileType()
                    ? type.clone(*variable.getFileType())
                    : type);
}

} // namespace

SmallVector<VariableOp> InitialWeights::stored(ArrayRef<VariableOp> variables) {
  llvm::StringSet<> keys;
  SmallVector<VariableOp> found;
  for (VariableOp variable : variables)
    if ((variable.isParameter() || variable.getKind() == VariableKind::Buffer) &&
        !variable.getSliceOf() && keys.insert(variable.getKey()).second)
      found.push_back(variable);
  return found;
}

const WeightSource *InitialWeights::sourceOf(VariableOp variable) const {
  FactorAttr factor = variable.getFactorAttr();
  const WeightSource *source =
      model.findSource(variable.getScope(), variable.withoutScope(factor ? StringRef(factor.getOf())
                                                                         : variable.getKey()));
  if (!factor)
    return source;
  // Where each cloud draws the model for itself, it draws the adapters too.
  std::optional<double> bound = variable.getUniform();
  if (!bound || !source || source->extent())
    return nullptr;
  uint32_t key = keyOf(variable, seed);
  Draw draw = {.parameters = {-*bound, *bound},
               .generator = {deriveKey(key, 0), deriveKey(key, 1), deriveKey(key, 2), 1}};
  return &(adapters[variable.getKey().str()] = {storedSpec(variable), draw});
}

Status InitialWeights::streamModel(StringRef scope, StringRef name,
                                   function_ref<ByteSink(DType)> convert) const {
  const WeightSource *source = model.findSource(scope, name);
  return source ? sources.stream(*source, convert(source->spec.dtype))
                : model.stream(scope, name, convert(DType::F32));
}

Result<InitialWeights::Factors> InitialWeights::factorMatrix(VariableOp factor) const {
  FactorAttr of = factor.getFactorAttr();
  int64_t rows = of.getRows(), columns = of.getColumns(),
          rank = *llvm::min_element(factor.getTensorType().getShape());
  std::vector<float> weight(rows * columns);
  std::span<std::byte> unfilled = std::as_writable_bytes(std::span(weight));
  ByteSink fill = [&](std::span<const std::byte> piece) -> Status {
    if (piece.size() > unfilled.size())
      return systemFailure("{} is larger than its shape says", of.getOf().str());
    std::ranges::copy(piece, unfilled.begin());
    unfilled = unfilled.subspan(piece.size());
    return {};
  };
  NEB_TRY(streamModel(factor.getScope(), factor.withoutScope(of.getOf()),
                      [&](DType given) { return convertInto(given, DType::F32, fill); }));
  std::vector<float> left(rows * rank), values(rank), middle(rank * rank), right(rank * columns);
  if (!neb::factorMatrix({rows, columns, rank}, weight.data(), left.data(), values.data(),
                         right.data()))
    return badInput("the model's weight {} is not finite, so low_rank_split cannot factor it",
                    of.getOf().str());
  for (auto [i, value] : llvm::enumerate(values))
    middle[i * rank + i] = value;
  return Factors{
      {FactorRole::SvdLeft, left}, {FactorRole::SvdMiddle, middle}, {FactorRole::SvdRight, right}};
}

Status InitialWeights::stream(VariableOp variable, const ByteSink &sink) const {
  if (variable.getUniform() && variable.getFactor() && model.factors) {
    const TensorView *given = model.factors->find(std::string_view(variable.getKey()));
    if (!given || given->spec != storedSpec(variable))
      return badInput("model.adapter has no {} for {}", describe(storedSpec(variable)),
                      variable.getKey().str());
    return sink(given->bytes);
  }
  if (std::optional<double> bound = variable.getUniform()) {
    if (const WeightSource *source = variable.getFactor() ? sourceOf(variable) : nullptr)
      return sources.stream(*source, sink);
    std::vector<float> values = drawUniform(variable, seed, *bound);
    return sink(std::as_bytes(std::span(values)));
  }
  if (FactorAttr factor = variable.getFactorAttr()) {
    Factors &factors = factored[factor.getOf().str()];
    if (factors.empty()) {
      NEB_ASSIGN(factors, factorMatrix(variable));
    }
    return sink(std::as_bytes(std::span(factors[factor.getRole()])));
  }
  StringRef name = variable.withoutScope(variable.getKey());
  DType wanted = storedSpec(variable).dtype;
  return streamModel(variable.getScope(), name, [&](DType given) {
    if (int bits = variable.getPackedBits())
      return packInto(given, bits, name.str(), sink);
    return isFloat(wanted) ? convertInto(given, wanted, sink) : sink;
  });
}

Status InitialWeights::identify(VariableOp variable, const ByteSink &sink) const {
  const WeightSource *source = sourceOf(variable);
  return source ? sink(asBytes(source->identity())) : stream(variable, sink);
}

Result<proto::Source> InitialWeights::describeSource(VariableOp variable) const {
  WeightSource source = *sourceOf(variable);
  if (auto *extent = std::get_if<ShardExtent>(&source.place);
      extent && extent->shard.isAtHand() && !extent->shard.repository.empty()) {
    Sha256 digest;
    NEB_TRY(sources.stream(source, [&](std::span<const std::byte> piece) -> Status {
      digest.update(piece);
      return {};
    }));
    extent->sha256 = digest.finish();
  }
  return toProto(source, variable.getPackedBits());
}

Status InitialWeights::write(ArrayRef<VariableOp> variables, const std::filesystem::path &file,
                             proto::Bundle &bundle) const {
  SmallVector<VariableOp> held;
  std::vector<NamedSpec> specs;
  llvm::StringMap<proto::Source> named;
  for (VariableOp variable : stored(variables)) {
    if (areFetched && sourceOf(variable)) {
      NEB_ASSIGN(named[variable.getKey()], describeSource(variable));
      continue;
    }
    held.push_back(variable);
    specs.push_back({variable.getKey().str(), storedSpec(variable)});
  }
  for (proto::Variable &variable : *bundle.mutable_variables())
    if (named.contains(variable.name()))
      *variable.mutable_source() = named.at(variable.name());

  NEB_ASSIGN(SafetensorsWriter writer, SafetensorsWriter::create(file, specs));
  for (VariableOp variable : held)
    NEB_TRY(
        stream(variable, [&](std::span<const std::byte> bytes) { return writer.append(bytes); }));
  return writer.commit();
}

Plan::Delivery InitialWeights::measure(ArrayRef<VariableOp> variables) const {
  Plan::Delivery delivery;
  llvm::StringSet<> wholeShards;
  for (VariableOp variable : stored(variables)) {
    const WeightSource *source = sourceOf(variable);
    int64_t bytes = storedSpec(variable).bytes();
    if (!source || !areFetched) {
      delivery.sentBytes += bytes;
      delivery.storedBytes += bytes;
      delivery.fetchableBytes += source ? bytes : 0;
      continue;
    }
    delivery.storedBytes += fetchedFileBytes(toProto(*source, variable.getPackedBits()));
    const ShardExtent *extent = source->extent();
    if (!extent || extent->shard.repository.empty())
      continue;
    if (extent->shard.isAtHand())
      delivery.downloadedBytes += source->spec.bytes();
    else if (wholeShards.insert(extent->shard.sha256).second)
      delivery.downloadedBytes += extent->shard.bytes;
  }
  return delivery;
}

} // namespace neb::bundle
