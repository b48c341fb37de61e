#include "ir/semantics/Kernels.h"

#include <llvm/ADT/TypeSwitch.h>

using namespace mlir;

namespace neb {
namespace kernels {

const Tensor &Frame::operator[](Value operand) const {
  return *operands[llvm::find(op->getOperands(), operand).getIndex()];
}

void forEachIndex(Index shape, function_ref<void(Index, int64_t)> visit) {
  Shape index(shape.size(), 0);
  for (int64_t position = 0, count = ShapedType::getNumElements(shape); position < count;
       ++position) {
    visit(index, position);
    for (size_t axis = shape.size(); axis-- > 0;) {
      if (++index[axis] < shape[axis])
        break;
      index[axis] = 0;
    }
  }
}

int64_t positionOf(Index index, Index shape) {
  int64_t position = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis)
    position = position * shape[axis] + (shape[axis] == 1 ? 0 : index[axis]);
  return position;
}

} // namespace kernels

bool isTensorOp(Operation *op) {
  return op->getNumResults() > 0 && isa_and_present<NebDialect>(op->getDialect()) &&
         !isa<InputOp, ReadOp, TransferOp, StageOp, WholeBatchOp, AtStartOp>(op);
}

Result<Tensors> evaluate(Operation *op, ArrayRef<const Tensor *> operands) {
  Tensors results(op->result_type_begin(), op->result_type_end());
  kernels::Frame frame{op, operands, results};
  NEB_TRY(
      (llvm::TypeSwitch<Operation *, Status>(op)
           .Case<ConstantOp, IotaOp, UnaryOp, BinaryOp, CompareOp, SelectOp, ConvertOp, ReshapeOp,
                 TransposeOp, BroadcastOp, SliceOp, PadOp, ConcatOp, GatherOp, ScatterOp, ReduceOp,
                 ArgmaxOp, CumsumOp, MatmulOp, GeluOp, SiluOp, SoftmaxOp, LayerNormOp, RmsNormOp,
                 CrossEntropyOp, DropoutOp, RotaryOp, AttentionOp, AttentionGradOp, RoutedMatmulOp,
                 RoutedOuterOp, MatrixScanOp, GatedDeltaOp, GatedDeltaGradOp, NarrowOp, RotateOp,
                 QuantizeOp, DequantizeOp, UnpackOp, TopKOp, SpreadOp>([&](auto known) {
             kernels::run(known, frame);
             return Status();
           })
           .Case([&](SvdOp svd) { return kernels::run(svd, frame); })
           .Default([](Operation *other) {
             return systemFailure("{} is not a tensor op", other->getName().getStringRef().str());
           })));
  for (Tensor &result : results)
    result.fitToType();
  return results;
}

bool ConstantEvaluator::isConstant(Value value) {
  // Chains are as long as the model is deep, so this keeps its own stack.
  SmallVector<Operation *> pending = {value.getDefiningOp()};
  while (!pending.empty()) {
    Operation *op = pending.back();
    bool constant = op && isTensorOp(op);
    std::optional<Operation *> unknown;
    for (unsigned i = 0; constant && i < op->getNumOperands(); ++i) {
      Operation *source = op->getOperand(i).getDefiningOp();
      if (auto found = constantOps.find(source); found != constantOps.end())
        constant = found->second;
      else
        unknown = source;
    }
    if (constant && unknown)
      pending.push_back(*unknown);
    else
      constantOps[pending.pop_back_val()] = constant;
  }
  return constantOps[value.getDefiningOp()];
}

const Tensor *ConstantEvaluator::get(Value value) {
  if (!isConstant(value))
    return nullptr;
  Operation *op = value.getDefiningOp();
  if (!results.contains(op)) {
    auto operands = llvm::map_to_vector(op->getOperands(), [&](Value each) { return get(each); });
    if (llvm::is_contained(operands, nullptr))
      return nullptr;
    Result<Tensors> values = evaluate(op, operands);
    if (!values)
      return nullptr;
    results.emplace(op, std::move(*values));
  }
  return &results.at(op)[cast<OpResult>(value).getResultNumber()];
}

} // namespace neb
