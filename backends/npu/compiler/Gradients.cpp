#include "backends/npu/compiler/Gradients.h"

using namespace mlir;

namespace neb::npu {

bool isSeed(Operation *op) { return op->hasAttr(kSeedAttr); }

SmallVector<bool> findGradientOperands(StageOp stage) {
  DenseSet<Value> found;
  auto ofOperands = [&](Operation *op) {
    return llvm::map_to_vector(op->getOperands(), [&](Value each) { return found.contains(each); });
  };
  for (Operation &op : llvm::make_range(stage->getBlock()->begin(), Block::iterator(stage))) {
    if (auto earlier = dyn_cast<StageOp>(op)) {
      Gradients inside(*earlier.getBody(), ofOperands(earlier));
      for (auto [result, yielded] :
           llvm::zip(op.getResults(), earlier.getBody()->getTerminator()->getOperands()))
        if (inside.contains(yielded))
          found.insert(result);
    } else if (llvm::is_contained(ofOperands(&op), true)) {
      found.insert_range(op.getResults());
    }
  }
  return ofOperands(stage);
}

Gradients::Gradients(Block &body, ArrayRef<bool> areArgumentsGradients) {
  for (auto [argument, isGradient] : llvm::zip_equal(body.getArguments(), areArgumentsGradients))
    if (isGradient)
      values.insert(argument);
  for (Operation &op : body)
    if (isSeed(&op) || llvm::any_of(op.getOperands(), [&](Value each) { return contains(each); }))
      values.insert_range(op.getResults());
}

bool Gradients::isLinear(Operation *op) const {
  auto count = llvm::count_if(op->getOperands(),
                              [&](Value operand) { return isFloat(operand) && contains(operand); });
  if (count == 0)
    return !isFloat(op->getResult(0)) || !contains(op->getResult(0));
  bool addsOnlyGradients = llvm::all_of(op->getOperands(), [&](Value operand) {
    return !isFloat(operand) || contains(operand) || matchPattern(operand, m_AnyZeroFloat());
  });
  return llvm::TypeSwitch<Operation *, bool>(op)
      .Case<ReshapeOp, TransposeOp, BroadcastOp, SliceOp, PadOp, ConcatOp, SelectOp, CumsumOp>(
          [&](Operation *) { return addsOnlyGradients; })
      .Case([&](UnaryOp unary) { return unary.getKind() == UnaryKind::Neg; })
      .Case([&](ReduceOp reduce) { return reduce.getKind() == ReduceKind::Sum; })
      .Case([&](MatmulOp) { return count == 1; })
      .Case([&](BinaryOp binary) {
        BinaryKind kind = binary.getKind();
        if (kind == BinaryKind::Add || kind == BinaryKind::Sub)
          return addsOnlyGradients;
        return kind == BinaryKind::Mul ? count == 1
                                       : kind == BinaryKind::Div && !contains(binary.getRhs());
      })
      .Default(false);
}

} // namespace neb::npu
