#include "bundle/Weights.h"

#include "passes/precision/Attributes.h"
#include "passes/replicate/Attributes.h"
#include "passes/rewrite/Attributes.h"
#include "support/Elements.h"
#include "support/Random.h"
#include "support/Safetensors.h"

using namespace mlir;

namespace neb::bundle {
namespace {

/// Values in [-bound, bound) that depend on nothing but the seed and the variable's name.
std::vector<float> drawUniform(VariableOp variable, uint64_t seed, double bound) {
  // Steps count from 1, so no row shares this key.
  uint32_t key = rowKey(seed, /*step=*/0, /*row=*/0);
  for (unsigned char letter : storedNameOf(variable))
    key = deriveKey(key, letter);
  std::vector<float> values(variable.getTensorType().getNumElements());
  for (auto [index, value] : llvm::enumerate(values))
    value = static_cast<float>(bound * deriveKey(key, index) * 0x1p-31 - bound);
  return values;
}

} // namespace

bool InitialWeights::isStored(VariableOp variable) {
  return variable.isParameter() || variable.getKind() == VariableKind::Buffer;
}

Status InitialWeights::stream(VariableOp variable, const ByteSink &sink) const {
  if (variable->hasAttr(kRoundedAttr))
    return readModel(storedNameOf(variable).str(), [&](std::span<const std::byte> piece) {
      std::vector<std::byte> rounded(piece.size() / 2);
      convertElements(DType::F32, piece, DType::BF16, rounded);
      return sink(rounded);
    });
  auto bound = variable->getAttrOfType<FloatAttr>(kUniformAttr);
  if (!bound)
    return readModel(storedNameOf(variable).str(), sink);
  std::vector<float> values = drawUniform(variable, seed, bound.getValueAsDouble());
  return sink(std::as_bytes(std::span(values)));
}

Status InitialWeights::write(ArrayRef<VariableOp> variables,
                             const std::filesystem::path &file) const {
  std::vector<NamedSpec> specs;
  for (VariableOp variable : llvm::make_filter_range(variables, isStored))
    specs.push_back({storedNameOf(variable).str(), specOf(variable.getType())});
  NEB_ASSIGN(SafetensorsWriter writer, SafetensorsWriter::create(file, specs));
  for (VariableOp variable : llvm::make_filter_range(variables, isStored))
    NEB_TRY(
        stream(variable, [&](std::span<const std::byte> bytes) { return writer.append(bytes); }));
  return writer.commit();
}

} // namespace neb::bundle
