#include "ir/Builder.h"
#include "passes/rewrite/Attributes.h"
#include "passes/rewrite/Layers.h"
#include "passes/rewrite/Passes.h"
#include "support/Names.h"
#include "support/Patterns.h"

using namespace mlir;

namespace neb {

#define GEN_PASS_DEF_LORAPASS
#include "passes/rewrite/Passes.h.inc"

namespace {

constexpr llvm::StringLiteral kLoraAttr = "neb.lora";
/// Above the streams of the model's own dropout, which count its nodes.
constexpr int64_t kFirstDropoutStream = 1 << 30;

struct Request {
  int64_t rank;
  double alpha;
  double dropout;
  SmallVector<StringRef> targets;
  SmallVector<StringRef> alsoTrain;
  Location location;
};

FailureOr<Request> parseRequest(ModuleOp module) {
  auto fields = module->getAttrOfType<DictionaryAttr>(kLoraAttr);
  auto rank = fields ? fields.getAs<IntegerAttr>("rank") : IntegerAttr();
  if (!rank || rank.getInt() < 1)
    return emitError(module.getLoc()) << kLoraAttr << " needs a positive rank";
  auto number = [&](StringRef name, double fallback) {
    auto value = fields.getAs<FloatAttr>(name);
    return value ? value.getValueAsDouble() : fallback;
  };
  auto patterns = [&](StringRef name) {
    auto list = fields.getAs<ArrayAttr>(name);
    return list ? llvm::to_vector(list.getAsValueRange<StringAttr>()) : SmallVector<StringRef>();
  };
  auto location = fields.getAs<LocationAttr>("location");
  return Request{rank.getInt(),          number("alpha", static_cast<double>(rank.getInt())),
                 number("dropout", 0),   patterns("targets"),
                 patterns("also_train"), location ? Location(location) : module.getLoc()};
}

/// Whether no other product takes the result of `product`, as with the model's head.
bool isLast(MatmulOp product) {
  SetVector<Operation *> reached(product->user_begin(), product->user_end());
  for (size_t next = 0; next < reached.size(); ++next) {
    if (isa<MatmulOp, AttentionOp>(reached[next]))
      return false;
    reached.insert_range(reached[next]->getUsers());
  }
  return true;
}

/// The parameters among `candidates` that any of `patterns` selects. Each must select one.
FailureOr<DenseSet<Operation *>> select(const Request &request, ArrayRef<StringRef> patterns,
                                        ArrayRef<VariableOp> candidates, StringRef key,
                                        StringRef noun) {
  DenseSet<Operation *> selected;
  std::vector<std::string> names;
  for (VariableOp candidate : candidates)
    names.push_back(candidate.getName().str());
  for (StringRef pattern : patterns) {
    auto matches = llvm::filter_to_vector(candidates, [&](VariableOp candidate) {
      return matchesPattern(pattern, candidate.getName());
    });
    if (matches.empty())
      return emitError(request.location)
             << "the pattern \"" << pattern << "\" of lora." << key << " selects no " << noun
             << suggestPattern(pattern, names);
    selected.insert_range(matches);
  }
  return selected;
}

FailureOr<DenseSet<Operation *>> selectTargets(const Request &request, const Layers &layers) {
  SmallVector<VariableOp> linear;
  DenseSet<Operation *> inner;
  for (const auto &[weight, uses] : layers) {
    if (!uses.isLinear())
      continue;
    linear.push_back(weight);
    if (!isLast(uses.products.front()))
      inner.insert(weight);
  }
  if (request.targets.empty())
    return inner;
  return select(request, request.targets, linear, "targets",
                "linear layer with a weight of its own");
}

class Adapter {
public:
  Adapter(const Request &request, VariableOp weight, bool isOutputsFirst)
      : request(request), isOutputsFirst(isOutputsFirst) {
    ArrayRef<int64_t> shape = weight.getTensorType().getShape();
    int64_t inputs = shape[isOutputsFirst ? 1 : 0];
    int64_t outputs = shape[isOutputsFirst ? 0 : 1];
    OpBuilder ops(weight);
    ops.setInsertionPointAfter(weight);
    down = declare(ops, weight, "lora_A", {request.rank, inputs}, 1 / std::sqrt(inputs));
    up = declare(ops, weight, "lora_B", {outputs, request.rank}, 0);
  }

  void attach(MatmulOp product, int64_t stream) const {
    OpBuilder ops(product);
    ops.setInsertionPointAfter(product);
    Builder b(ops, product.getLoc());
    Value narrow = b.matmul(drop(b, product.getLhs(), stream), b.read(down), false, isOutputsFirst);
    Value scaled = b.mul(narrow, request.alpha / static_cast<double>(request.rank));
    Value sum = b.add(product.getResult(), b.matmul(scaled, b.read(up), false, isOutputsFirst));
    product.getResult().replaceAllUsesExcept(sum, sum.getDefiningOp());
  }

private:
  VariableOp declare(OpBuilder &ops, VariableOp weight, StringRef part, Shape shape,
                     double bound) const {
    if (!isOutputsFirst)
      std::ranges::reverse(shape);
    std::string name = (weight.getName() + "." + part + (isOutputsFirst ? "" : "_T")).str();
    auto variable =
        VariableOp::create(ops, weight.getLoc(), VariableKind::Weight, name,
                           weight.getTensorType().clone(shape), FlatSymbolRefAttr(), StringAttr());
    variable->setAttr(kUniformAttr, ops.getF64FloatAttr(bound));
    return variable;
  }

  /// Dropout is keyed by row, so rows that an export has merged with positions come apart again.
  /// An input without rows, such as a table of positions, is left whole.
  Value drop(Builder &b, Value input, int64_t stream) const {
    auto graph = cast<GraphOp>(input.getParentBlock()->getParentOp());
    auto rows = static_cast<int64_t>(graph.getRows());
    int64_t width = shapeOf(input).back();
    if (request.dropout == 0 || rows == 0 || sizeOf(input) / width % rows != 0)
      return input;
    Value byRow = b.reshape(input, {rows, sizeOf(input) / width / rows, width});
    Value dropped =
        b.create<DropoutOp>(byRow, getBatchInput(graph, kRowKeysInput), request.dropout, stream);
    return b.reshape(dropped, shapeOf(input));
  }

  const Request &request;
  bool isOutputsFirst;
  VariableOp down;
  VariableOp up;
};

LogicalResult applyLora(ModuleOp module, const Request &request) {
  Layers layers = findLayers(module);
  auto parameters = llvm::to_vector(llvm::make_first_range(layers));
  auto targets = selectTargets(request, layers);
  auto trainedWhole = select(request, request.alsoTrain, parameters, "also_train", "weight");
  if (failed(targets) || failed(trainedWhole))
    return failure();

  DenseMap<Block *, int64_t> adaptedProducts;
  for (auto &[weight, uses] : layers) {
    if (trainedWhole->contains(weight) || weight->hasAttr(kFreshAttr))
      continue;
    weight.setKind(VariableKind::Frozen);
    if (!targets->contains(weight))
      continue;
    Adapter adapter(request, weight, uses.isOutputsFirst);
    for (MatmulOp product : uses.products)
      adapter.attach(product, kFirstDropoutStream + adaptedProducts[product->getBlock()]++);
  }
  if (adaptedProducts.empty())
    return emitError(request.location) << "lora finds no linear layer to adapt; name some in its "
                                          "targets, which also_train must not select too";
  return success();
}

struct LoraPass : impl::LoraPassBase<LoraPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (!module->hasAttr(kLoraAttr))
      return markAllAnalysesPreserved();
    FailureOr<Request> request = parseRequest(module);
    if (failed(request) || failed(applyLora(module, *request)))
      return signalPassFailure();
    module->removeAttr(kLoraAttr);
  }
};

} // namespace
} // namespace neb
