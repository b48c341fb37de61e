#include "passes/analysis/MaskProbe.h"

#include "ir/Ops.h"
#include "ir/semantics/Evaluate.h"

using namespace mlir;

namespace neb {

const Tensor &MaskProbe::get(Value value) {
  Operation *op = value.getDefiningOp();
  if (isa<TransferOp>(op))
    return get(op->getOperand(0));
  if (!known.contains(op))
    known.emplace(op, compute(op));
  return known.at(op)[cast<OpResult>(value).getResultNumber()];
}

std::vector<Tensor> MaskProbe::compute(Operation *op) {
  if (isTensorOp(op) && !isa<MatmulOp, RoutedMatmulOp, GatedDeltaOp>(op)) {
    auto operands = llvm::map_to_vector(op->getOperands(), [&](Value each) { return &get(each); });
    if (Result<Tensors> results = evaluate(op, operands))
      return {std::move_iterator(results->begin()), std::move_iterator(results->end())};
  }
  std::vector<Tensor> results(op->result_type_begin(), op->result_type_end());
  if (isa<InputOp>(op)) {
    Tensor &input = results[0];
    int64_t step = op->getResult(0) == padded ? input.shape().back() : 1;
    for (int64_t i = 0; i < input.size(); i += step)
      if (input.isReal())
        input.reals[i] = 1;
      else
        input.integers[i] = 1;
  }
  return results;
}

} // namespace neb
