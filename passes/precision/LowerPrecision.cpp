#include "ir/Builder.h"
#include "passes/Cost.h"
#include "passes/Passes.h"
#include "passes/Placement.h"
#include "passes/analysis/Provenance.h"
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

class GraphRounder {
public:
  GraphRounder(GraphOp graph, const SymbolTable &symbols, ArrayRef<bool> rounds)
      : body(*graph.getBody()), provenance(graph, symbols), rounds(rounds),
        ops(graph.getContext()) {}

  void run() {
    for (Operation *op : llvm::to_vector(llvm::make_pointer_range(body))) {
      if (!rounds[placeOf(op).segment])
        continue;
      // A product that involves no weight, as of rotary angles, needs all its digits.
      if (!factorsOf(op).empty() && isRoundable(op->getResult(0)))
        for (OpOperand &factor : factorsOf(op))
          factor.set(rounded(factor.get(), op));
      if (placeOf(op).phase == Phase::Forward)
        for (Value input : activationInputsOf(op))
          if (isRoundable(input) && !isVariable(input))
            saveRounded(input);
      // Attention's gradient reads its result, which the next product keeps rounded anyway.
      if (placeOf(op).phase == Phase::Forward && (isa<AttentionOp>(op) || isKeptTranspose(op)) &&
          isRoundable(op->getResult(0)))
        saveRounded(op->getResult(0));
    }
    eraseDeadOps(body);
  }

private:
  bool isRoundable(Value value) const {
    return elementTypeOf(value).isF32() && provenance[value].learned;
  }

  static bool isVariable(Value value) {
    Operation *source = value.getDefiningOp();
    return isView(source) ? isVariable(source->getOperand(0)) : isa<ReadOp>(source);
  }

  /// Rounds where the value is made, so that later stages keep only the rounded one. A variable is
  /// rounded where `user` stands instead, or each micro-batch would keep a copy of it.
  Value rounded(Value value, Operation *user) {
    if (Value known = roundings.lookup(value))
      return known;
    Operation *source = value.getDefiningOp();
    Value input =
        isView(source) && !isKeptTranspose(source) ? rounded(source->getOperand(0), user) : value;
    bool isShared = !isVariable(value);
    isShared ? ops.setInsertionPointAfter(source) : ops.setInsertionPoint(user);
    ops.place = placeOf(isShared ? source : user);
    Value result;
    if (input == value) {
      result = Builder(ops, value.getLoc()).convert(value, ops.getBF16Type());
    } else {
      Operation *view = ops.clone(*source);
      view->setOperand(0, input);
      result = view->getResult(0);
      result.setType(typeOf(value).clone(ops.getBF16Type()));
    }
    if (isShared)
      roundings[value] = result;
    return result;
  }

  /// Makes the backward pass read `value` from its rounding. Products do so anyway.
  void saveRounded(Value value) {
    for (OpOperand &use : llvm::make_early_inc_range(value.getUses())) {
      Operation *user = use.getOwner();
      if (placeOf(user).phase == Phase::Forward || isView(user) || !factorsOf(user).empty())
        continue;
      Value saved = rounded(value, user);
      ops.setInsertionPoint(user);
      ops.place = placeOf(user);
      use.set(Builder(ops, user->getLoc()).convert(saved, ops.getF32Type()));
    }
  }

  Block &body;
  Provenance provenance;
  ArrayRef<bool> rounds; ///< By segment.
  PlacingBuilder ops;
  DenseMap<Value, Value> roundings;
};

struct LowerPrecision : impl::LowerPrecisionPassBase<LowerPrecision> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    FailureOr<Route> route = readRoute(module);
    if (failed(route))
      return signalPassFailure();
    auto traits = llvm::map_to_vector<1>(*route, [](DeviceOp device) { return traitsOf(device); });
    auto rounds = llvm::map_to_vector(
        traits, [](const Traits &own) { return own.precision == Precision::Bf16; });
    SymbolTable symbols(module);
    if (llvm::is_contained(rounds, true))
      for (GraphMode mode : {GraphMode::Train, GraphMode::Eval})
        for (GraphOp graph : graphsOf(module, mode))
          GraphRounder(graph, symbols, rounds).run();
    applyStorage(module, symbols, traits);
    module.walk([&](MatmulOp product) {
      if (product.getRhs().getDefiningOp<UnpackOp>() &&
          traits[placeOf(product.getOperation()).segment].precision == Precision::Int8)
        product->setAttr(kInIntegersAttr, UnitAttr::get(&getContext()));
    });
  }
};

} // namespace
} // namespace neb
