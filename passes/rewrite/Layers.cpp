#include "passes/rewrite/Layers.h"

using namespace mlir;

namespace neb {
namespace {

void collectUses(Value weight, bool isTransposed, Uses &uses) {
  for (OpOperand &use : weight.getUses()) {
    auto transpose = dyn_cast<TransposeOp>(use.getOwner());
    auto product = dyn_cast<MatmulOp>(use.getOwner());
    if (rankOf(weight) == 2 && transpose) {
      collectUses(transpose, isTransposed != (transpose.getPermutation()[0] == 1), uses);
    } else if (rankOf(weight) == 2 && product && use == product.getRhsMutable() &&
               !product.getTransposeLhs()) {
      bool isOutputsFirst = isTransposed != product.getTransposeRhs();
      uses.hasOther |= !uses.products.empty() && uses.isOutputsFirst != isOutputsFirst;
      uses.isOutputsFirst = isOutputsFirst;
      uses.products.push_back(product);
    } else {
      uses.hasOther = true;
    }
  }
}

} // namespace

Layers findLayers(ModuleOp module) {
  Layers layers;
  for (VariableOp variable : module.getOps<VariableOp>())
    if (variable.isParameter())
      layers[variable];
  SymbolTable symbols(module);
  module.walk([&](ReadOp read) {
    auto *layer = layers.find(symbols.lookup<VariableOp>(read.getVariable()));
    if (layer != layers.end())
      collectUses(read, false, layer->second);
  });
  return layers;
}

bool decides(Operation *product) {
  SetVector<Operation *> reached(product->user_begin(), product->user_end());
  for (size_t next = 0; next < reached.size(); ++next) {
    Operation *op = reached[next];
    if (isa<ArgmaxOp>(op))
      return true;
    if (isa<MatmulOp, RoutedMatmulOp, AttentionOp, GatedDeltaOp>(op))
      return false;
    reached.insert_range(op->getUsers());
  }
  return true;
}

VariableOp declareFactor(OpBuilder &ops, VariableOp matrix, FactorRole role,
                         ArrayRef<int64_t> shape) {
  RankedTensorType type = matrix.getTensorType();
  auto factor =
      VariableOp::create(ops, matrix.getLoc(), VariableKind::Weight,
                         (matrix.getName() + "." + stringifyEnum(role)).str(), type.clone(shape));
  factor.setScope(matrix.getScope());
  factor.setFactorAttr(FactorAttr::get(ops.getContext(), role, matrix.getName(), type.getDimSize(0),
                                       type.getDimSize(1)));
  return factor;
}

} // namespace neb
