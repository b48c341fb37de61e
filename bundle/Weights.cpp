#include "bundle/Weights.h"

#include "support/Elements.h"
#include "support/Random.h"
#include "support/Safetensors.h"
#include "support/svd/TruncatedSvd.h"

using namespace mlir;

namespace neb::bundle {
namespace {

/// Values in [-bound, bound) that depend on nothing but the seed and the variable's name.
std::vector<float> drawUniform(VariableOp variable, uint64_t seed, double bound) {
  // Steps count from 1, so no row shares this key.
  uint32_t key = rowKey(seed, /*step=*/0, /*row=*/0);
  for (unsigned char letter : variable.getKey())
    key = deriveKey(key, letter);
  std::vector<float> values(variable.getTensorType().getNumElements());
  for (auto [index, value] : llvm::enumerate(values))
    value = static_cast<float>(bound * deriveKey(key, index) * 0x1p-31 - bound);
  return values;
}

} // namespace

bool InitialWeights::isStored(VariableOp variable) {
  return !variable.getSliceOf() &&
         (variable.isParameter() || variable.getKind() == VariableKind::Buffer);
}

Result<InitialWeights::Factors> InitialWeights::factorMatrix(VariableOp factor) const {
  FactorAttr of = factor.getFactorAttr();
  int64_t rows = of.getRows(), columns = of.getColumns(),
          rank = *llvm::min_element(factor.getTensorType().getShape());
  std::vector<float> weight(rows * columns);
  std::span<std::byte> unfilled = std::as_writable_bytes(std::span(weight));
  NEB_TRY(readModel(factor.getScope(), factor.withoutScope(of.getOf()),
                    [&](std::span<const std::byte> piece) -> Status {
                      if (piece.size() > unfilled.size())
                        return systemFailure("{} is larger than its shape says", of.getOf().str());
                      std::ranges::copy(piece, unfilled.begin());
                      unfilled = unfilled.subspan(piece.size());
                      return {};
                    }));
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
  if (std::optional<double> bound = variable.getUniform()) {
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
  ByteSink round = [&](std::span<const std::byte> piece) {
    std::vector<std::byte> rounded(piece.size() / 2);
    convertElements(DType::F32, piece, DType::BF16, rounded);
    return sink(rounded);
  };
  return readModel(variable.getScope(), variable.withoutScope(variable.getKey()),
                   variable.getStorage() == Storage::Rounded ? round : sink);
}

Status InitialWeights::write(ArrayRef<VariableOp> variables,
                             const std::filesystem::path &file) const {
  std::vector<NamedSpec> specs;
  for (VariableOp variable : llvm::make_filter_range(variables, isStored))
    specs.push_back({variable.getKey().str(), specOf(variable.getType())});
  NEB_ASSIGN(SafetensorsWriter writer, SafetensorsWriter::create(file, specs));
  for (VariableOp variable : llvm::make_filter_range(variables, isStored))
    NEB_TRY(
        stream(variable, [&](std::span<const std::byte> bytes) { return writer.append(bytes); }));
  return writer.commit();
}

} // namespace neb::bundle
