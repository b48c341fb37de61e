#include "frontends/onnx/Operators.h"

namespace neb::onnx_import {

llvm::ArrayRef<OperatorFamily> operatorFamilies() {
  static const std::array families = std::to_array<OperatorFamily>({
      {"Arithmetic and logic", arithmeticOperators()},
      {"Activations", activationOperators()},
      {"Matrix products", productOperators()},
      {"Convolutions", convolutionOperators()},
      {"Attention", attentionOperators()},
      {"Normalisation", normalizationOperators()},
      {"Reductions", reductionOperators()},
      {"Losses", lossOperators()},
      {"Shapes", shapeOperators()},
      {"Slicing and joining", slicingOperators()},
      {"Indexing", indexingOperators()},
      {"Constants", constantOperators()},
      {"Random draws", randomOperators()},
      {"Control and sequences", controlOperators()},
  });
  return families;
}

const Operator *findOperator(llvm::StringRef name, int64_t opset) {
  static const auto byName = [] {
    llvm::StringMap<std::map<int64_t, const Operator *>> versions;
    for (const OperatorFamily &family : operatorFamilies())
      for (const Operator &entry : family.operators)
        versions[entry.name][entry.firstOpset] = &entry;
    return versions;
  }();
  auto found = byName.find(name);
  if (found == byName.end() || opset > kNewestOpset)
    return nullptr;
  auto later = found->second.upper_bound(opset);
  return later == found->second.begin() ? nullptr : std::prev(later)->second;
}

} // namespace neb::onnx_import
