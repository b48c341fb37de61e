#include "bundle/SvdFactors.h"

#include "passes/rewrite/Attributes.h"
#include "support/svd/TruncatedSvd.h"

#include <map>

using namespace mlir;

namespace neb::bundle {
namespace {

struct Factor {
  std::string weight, part;
  SvdSizes sizes;
};

using Parts = std::map<std::string, std::vector<float>>;

Result<Parts> factorWeight(const ModelReader &readModel, const Factor &factor) {
  auto [rows, columns, rank] = factor.sizes;
  std::vector<float> weight(rows * columns);
  std::span<std::byte> unfilled = std::as_writable_bytes(std::span(weight));
  NEB_TRY(readModel(factor.weight, [&](std::span<const std::byte> piece) -> Status {
    if (piece.size() > unfilled.size())
      return systemFailure("{} is larger than its shape says", factor.weight);
    std::ranges::copy(piece, unfilled.begin());
    unfilled = unfilled.subspan(piece.size());
    return {};
  }));

  std::vector<float> left(rows * rank), values(rank), middle(rank * rank), right(rank * columns);
  if (!factorMatrix(factor.sizes, weight.data(), left.data(), values.data(), right.data()))
    return badInput("the model's weight {} is not finite, so low_rank_split cannot factor it",
                    factor.weight);
  for (auto [i, value] : llvm::enumerate(values))
    middle[i * rank + i] = value;
  return Parts{{"left", left}, {"middle", middle}, {"right", right}};
}

} // namespace

ModelReader withSvdFactors(ModelReader readModel, ModuleOp module) {
  std::map<std::string, Factor> factors;
  for (VariableOp variable : module.getOps<VariableOp>())
    if (auto fields = variable->getAttrOfType<DictionaryAttr>(kSvdFactorAttr)) {
      auto shape = fields.getAs<DenseI64ArrayAttr>("shape");
      int64_t rank = *llvm::min_element(variable.getTensorType().getShape());
      factors[variable.getName().str()] = {fields.getAs<StringAttr>("weight").str(),
                                           fields.getAs<StringAttr>("factor").str(),
                                           {shape[0], shape[1], rank}};
    }
  // Each factor is read for the plan's hash and again for its bundle.
  auto factored = std::make_shared<std::map<std::string, Parts>>();
  return [readModel = std::move(readModel), factors, factored](const std::string &name,
                                                               const ByteSink &sink) -> Status {
    auto found = factors.find(name);
    if (found == factors.end())
      return readModel(name, sink);
    Parts &parts = (*factored)[found->second.weight];
    if (parts.empty()) {
      NEB_ASSIGN(parts, factorWeight(readModel, found->second));
    }
    return sink(std::as_bytes(std::span(parts[found->second.part])));
  };
}

} // namespace neb::bundle
