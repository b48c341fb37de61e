#include "ir/Builder.h"
#include "passes/Cost.h"
#include "passes/Passes.h"
#include "passes/Placement.h"
#include "passes/precision/RoundResults.h"
#include "passes/precision/Storage.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_LOWERPRECISIONPASS
#include "passes/Passes.h.inc"

namespace {

/// The operands of an activation function, or of the product by which one gates another tensor.
/// They are the widest tensors that the backward pass keeps, and it needs them only roughly.
ValueRange activationInputsOf(Operation *op) {
  auto isActivation = [](Value value) { return isa<GeluOp, SiluOp>(value.getDefiningOp()); };
  auto binary = dyn_cast<BinaryOp>(op);
  bool isRelu = binary && binary.getKind() == BinaryKind::Max &&
                matchPattern(binary.getRhs(), m_AnyZeroFloat());
  bool isGate = binary && binary.getKind() == BinaryKind::Mul &&
                llvm::any_of(op->getOperands(), isActivation);
  return isa<GeluOp, SiluOp>(op) || isRelu || isGate ? ValueRange(op->getOperands()) : ValueRange();
}

/// `traits` are those of each segment.
void roundGraph(GraphOp graph, const SymbolTable &symbols, ArrayRef<Traits> traits) {
  auto opsWhere = [&](auto holds) {
    return llvm::filter_to_vector(llvm::make_pointer_range(*graph.getBody()), [&](Operation *op) {
      return holds(traits[placeOf(op).segment]);
    });
  };
  auto withRoundedResults = opsWhere([](const Traits &own) { return own.roundsResults; });
  repeatActivations(withRoundedResults);
  Roundings roundings(graph, symbols);
  SmallVector<Value> productSums = arrangeProductSums(withRoundedResults, roundings);
  for (Operation *op :
       opsWhere([](const Traits &own) { return own.precision == Precision::Bf16; })) {
    if (!factorsOf(op).empty() && roundings.isRoundable(op->getResult(0))) {
      for (OpOperand &factor : factorsOf(op))
        factor.set(roundings.rounded(factor.get(), op));
      if (auto gradient = dyn_cast<AttentionGradOp>(op); gradient && gradient.getOutput())
        gradient.getOutputMutable().assign(roundings.rounded(gradient.getOutput(), op));
    }
    if (placeOf(op).phase != Phase::Forward)
      continue;
    for (Value input : activationInputsOf(op))
      if (roundings.isRoundable(input) && !isVariable(input))
        roundings.saveRounded(input);
    // Attention's gradient reads its result, which the next product keeps rounded anyway.
    if ((isa<AttentionOp>(op) || isKeptTranspose(op)) && roundings.isRoundable(op->getResult(0)))
      roundings.saveRounded(op->getResult(0));
  }
  roundResults(withRoundedResults, productSums, roundings);
  eraseDeadOps(*graph.getBody());
}

struct LowerPrecision : impl::LowerPrecisionPassBase<LowerPrecision> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    FailureOr<Route> route = readRoute(module);
    if (failed(route))
      return signalPassFailure();
    auto traits = llvm::map_to_vector<1>(*route, [](DeviceOp device) { return traitsOf(device); });
    SymbolTable symbols(module);
    if (llvm::any_of(traits, [](const Traits &own) { return own.precision == Precision::Bf16; }))
      for (GraphMode mode : {GraphMode::Train, GraphMode::Eval})
        for (GraphOp graph : graphsOf(module, mode))
          roundGraph(graph, symbols, traits);
    applyStorage(module, symbols, traits);
    module.walk([&](Operation *product) {
      if (isa<MatmulOp, RoutedMatmulOp>(product) &&
          product->getOperand(1).getDefiningOp<UnpackOp>() &&
          traits[placeOf(product).segment].precision == Precision::Int8)
        product->setAttr(kInIntegersAttr, UnitAttr::get(&getContext()));
    });
  }
};

} // namespace
} // namespace neb
