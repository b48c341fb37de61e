#include "passes/analysis/Provenance.h"

using namespace mlir;

namespace neb {
namespace {

/// Whether the result can hold this operand's elements unchanged, whatever the other operands are.
bool passesThrough(OpOperand &operand) {
  Operation *op = operand.getOwner();
  unsigned index = operand.getOperandNumber();
  return isa<ConcatOp>(op) || (isa<SelectOp>(op) && index != 0) ||
         (isa<GatherOp, ScatterOp>(op) && index != 1);
}

} // namespace

void addInputs(Inputs &inputs, ArrayRef<InputOp> more) {
  for (InputOp input : more) {
    llvm::erase(inputs, input);
    inputs.push_back(input);
  }
}

Provenance::Provenance(GraphOp graph, const SymbolTable &symbols) {
  visit(*graph.getBody(), symbols);
}

void Provenance::visit(Block &block, const SymbolTable &symbols) {
  auto forward = [&](ValueRange targets, ValueRange sources) {
    for (auto [target, source] : llvm::zip_equal(targets, sources))
      origins.try_emplace(target, (*this)[source]);
  };
  for (Operation &op : block) {
    if (auto stage = dyn_cast<StageOp>(op)) {
      forward(stage.getBody()->getArguments(), stage.getInputs());
      visit(*stage.getBody(), symbols);
      forward(stage.getResults(), stage.getBody()->getTerminator()->getOperands());
      continue;
    }
    Origin origin = combine(&op);
    if (auto input = dyn_cast<InputOp>(op); input && input.getRole() != InputRole::Setting)
      origin = {.data = input.getRole() == InputRole::Data, .shown = {input}};
    if (auto read = dyn_cast<ReadOp>(op)) {
      auto variable = symbols.lookup<VariableOp>(read.getVariable());
      origin.data = variable.describesData();
      origin.learned = origin.data || variable.holdsParameter();
    }
    for (Value result : op.getResults())
      origins[result] = origin;
  }
}

Origin Provenance::combine(Operation *op) const {
  // Shifting or scaling by a weight leaves data as plain as it was. It takes a product with one, a
  // lookup in one, or an activation.
  bool mixes = llvm::any_of(op->getOperands(), [&](Value operand) {
    Origin origin = (*this)[operand];
    return origin.learned && !origin.isRaw() &&
           (origin.data || isa<MatmulOp, RoutedMatmulOp, GatherOp>(op));
  });
  Origin result;
  for (OpOperand &operand : op->getOpOperands()) {
    Origin origin = (*this)[operand.get()];
    result.data |= origin.data;
    result.learned |= origin.learned;
    if (!mixes || passesThrough(operand))
      addInputs(result.shown, origin.shown);
  }
  return result;
}

} // namespace neb
