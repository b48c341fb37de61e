#include "ir/RowAxes.h"
#include "passes/Passes.h"
#include "passes/rewrite/Layers.h"
#include "support/Names.h"
#include "support/Patterns.h"

using namespace mlir;

namespace neb {

#define GEN_PASS_DEF_LORAPASS
#include "passes/Passes.h.inc"

namespace {

/// Above the streams of the model's own dropout, which count its nodes.
constexpr int64_t kFirstDropoutStream = 1 << 30;

/// The parameters among `candidates` that any of `patterns` selects. Each must select one.
FailureOr<DenseSet<Operation *>> select(LoraOp request, ArrayAttr patterns,
                                        ArrayRef<VariableOp> candidates, StringRef key,
                                        StringRef noun) {
  DenseSet<Operation *> selected;
  std::vector<std::string> names;
  for (VariableOp candidate : candidates)
    names.push_back(candidate.withoutScope(candidate.getName()).str());
  for (StringRef pattern : patterns.getAsValueRange<StringAttr>()) {
    auto matches = llvm::filter_to_vector(candidates, [&](VariableOp candidate) {
      return matchesPattern(pattern, candidate.withoutScope(candidate.getName()));
    });
    if (matches.empty())
      return emitError(request.getLoc())
             << "the pattern \"" << pattern << "\" of lora." << key << " selects no " << noun
             << suggestPattern(pattern, names);
    selected.insert_range(matches);
  }
  return selected;
}

FailureOr<DenseSet<Operation *>> selectTargets(LoraOp request, const Layers &layers) {
  SmallVector<VariableOp> linear;
  DenseSet<Operation *> inner;
  for (const auto &[weight, uses] : layers) {
    if (!uses.isLinear())
      continue;
    linear.push_back(weight);
    if (!decides(uses.products.front()))
      inner.insert(weight);
  }
  if (request.getTargets().empty())
    return inner;
  return select(request, request.getTargets(), linear, "targets",
                "linear layer with a weight of its own");
}

class Adapter {
public:
  Adapter(LoraOp request, VariableOp weight, bool isOutputsFirst)
      : request(request), isOutputsFirst(isOutputsFirst) {
    ArrayRef<int64_t> shape = weight.getTensorType().getShape();
    int64_t inputs = shape[isOutputsFirst ? 1 : 0];
    int64_t outputs = shape[isOutputsFirst ? 0 : 1];
    OpBuilder ops(weight);
    ops.setInsertionPointAfter(weight);
    using enum FactorRole;
    down = declare(ops, weight, isOutputsFirst ? LoraA : LoraATransposed,
                   {request.getRank(), inputs}, 1 / std::sqrt(inputs));
    up = declare(ops, weight, isOutputsFirst ? LoraB : LoraBTransposed,
                 {outputs, request.getRank()}, 0);
  }

  void attach(MatmulOp product, int64_t rowStride, int64_t stream) {
    OpBuilder ops(product);
    ops.setInsertionPointAfter(product);
    Builder b(ops, product.getLoc());
    Value dropped = drop(b, product.getLhs(), rowStride, stream);
    Value narrow = b.matmul(dropped, b.read(down), false, isOutputsFirst);
    Value scaled = b.mul(narrow, request.getAlpha() / static_cast<double>(request.getRank()));
    Value sum = b.add(product.getResult(), b.matmul(scaled, b.read(up), false, isOutputsFirst));
    product.getResult().replaceAllUsesExcept(sum, sum.getDefiningOp());
  }

private:
  VariableOp declare(OpBuilder &ops, VariableOp weight, FactorRole role, Shape shape,
                     double bound) const {
    if (!isOutputsFirst)
      std::ranges::reverse(shape);
    VariableOp variable = declareFactor(ops, weight, role, shape);
    variable.setUniformAttr(ops.getF64FloatAttr(bound));
    return variable;
  }

  Value drop(Builder &b, Value input, int64_t rowStride, int64_t stream) {
    auto graph = cast<GraphOp>(input.getParentBlock()->getParentOp());
    if (request.getDropout() == 0 || graph.getRows() == 0 || sizeOf(input) == 0)
      return input;
    KeyedRows keyed(input, rowStride, graph.getRows());
    int64_t rows = keyed.shape().front(), width = keyed.shape().back();
    // [rows, positions, width], however the export has merged those.
    Value byRow = b.reshape(keyed.arrange(b, input), {rows, sizeOf(input) / width / rows, width});
    Value keys = keyed.selectKeys(b, getBatchInput(graph, kRowKeysInput));
    return keyed.restore(b, b.create<DropoutOp>(byRow, keys, request.getDropout(), stream));
  }

  LoraOp request;
  bool isOutputsFirst;
  VariableOp down;
  VariableOp up;
};

LogicalResult applyLora(ModuleOp module, LoraOp request) {
  Layers layers = findLayers(module);
  layers.remove_if([&](auto &layer) { return layer.first.getScope() != request.getScope(); });
  DenseMap<Operation *, int64_t> rowStrides;
  for (GraphOp graph : module.getOps<GraphOp>())
    for (RowAxes axes(graph); MatmulOp product : graph.getOps<MatmulOp>())
      rowStrides[product] = axes[product.getLhs()];
  auto parameters = llvm::to_vector(llvm::make_first_range(layers));
  auto targets = selectTargets(request, layers);
  auto trainedWhole = select(request, request.getAlsoTrain(), parameters, "also_train", "weight");
  if (failed(targets) || failed(trainedWhole))
    return failure();

  DenseMap<Block *, int64_t> adaptedProducts;
  for (auto &[weight, uses] : layers) {
    if (trainedWhole->contains(weight) || weight.getFresh())
      continue;
    weight.setKind(VariableKind::Frozen);
    if (!targets->contains(weight))
      continue;
    Adapter adapter(request, weight, uses.isOutputsFirst);
    for (MatmulOp product : uses.products)
      adapter.attach(product, rowStrides[product],
                     kFirstDropoutStream + request.getFirstStream() +
                         adaptedProducts[product->getBlock()]++);
  }
  if (adaptedProducts.empty())
    return emitError(request.getLoc()) << "lora finds no linear layer to adapt; name some in its "
                                          "targets, which also_train must not select too";
  return success();
}

struct LoraPass : impl::LoraPassBase<LoraPass> {
  void runOnOperation() override {
    for (LoraOp request : llvm::to_vector(getOperation().getOps<LoraOp>())) {
      if (failed(applyLora(getOperation(), request)))
        return signalPassFailure();
      request.erase();
    }
  }
};

} // namespace
} // namespace neb
