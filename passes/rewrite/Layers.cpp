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

} // namespace neb
