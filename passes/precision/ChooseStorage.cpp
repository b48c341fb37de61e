#include "ir/Widening.h"
#include "passes/Cost.h"
#include "passes/Passes.h"
#include "passes/precision/Storage.h"
#include "passes/rewrite/Layers.h"
#include "support/Packed.h"

using namespace mlir;

namespace neb {

#define GEN_PASS_DEF_CHOOSESTORAGEPASS
#include "passes/Passes.h.inc"

namespace {

/// How the model uses one weight.
struct WeightUses {
  bool inProducts = false;
  /// In anything but products and lookups, which could need all its digits.
  bool elsewhere = false;
  /// In a way that would take a widened copy of all of it.
  bool needsWhole = false;
  /// As a table, in the head or in a router. The first is read unmixed, and no later product
  /// averages the others' errors.
  bool atEdge = false;

  void add(Value weight) {
    for (OpOperand &use : weight.getUses()) {
      auto lookup = isLookup(use) ? cast<GatherOp>(use.getOwner()) : GatherOp();
      needsWhole |= !takesAsHeld(use) && !(lookup && lookup.getAxis() == 0);
      atEdge |= lookup || (takesAsHeld(use) && decides(use.getOwner()));
      if (isView(use.getOwner()))
        add(use.getOwner()->getResult(0));
      else if (use.getOperandNumber() < factorsOf(use.getOwner()).size())
        inProducts = true;
      else
        elsewhere |= !lookup || !weight.getDefiningOp<ReadOp>();
    }
  }
};

/// `bits` is 0 unless the job quantizes this weight's model.
Storage chooseStorage(VariableOp weight, const WeightUses &uses, bool rounds, int64_t bits) {
  RankedTensorType type = weight.getTensorType();
  if (weight.getKind() == VariableKind::Weight)
    return rounds && uses.inProducts ? Storage::WithRoundedCopy : Storage::Exact;
  bool mayWiden = !uses.needsWhole && type.getRank() >= 2 && type.getNumElements() > 0;
  if (mayWiden && bits && type.getShape().back() % kBlockValues == 0)
    return bits == 8 || uses.atEdge ? Storage::Int8 : Storage::Int4;
  if (rounds && uses.inProducts && !uses.elsewhere)
    return Storage::Rounded;
  return mayWiden && weight.getFileType() ? Storage::AsFiled : Storage::Exact;
}

LogicalResult checkRequest(ModuleOp module, QuantizeWeightsOp request) {
  for (DeviceOp device : module.getOps<DeviceOp>())
    if (!traitsOf(device).widensWeights)
      return emitError(request.getLoc())
             << "the device of cloud \"" << device.getCloudName()
             << "\" cannot multiply by quantized weights; remove model.quantize, or that cloud";
  if (llvm::none_of(module.getOps<VariableOp>(), [&](VariableOp weight) {
        return weight.getScope() == request.getScope() && weight.getPackedBits();
      }))
    return emitError(request.getLoc())
           << "model.quantize is for frozen matrices whose rows are a multiple of " << kBlockValues
           << " long, and the model has none; add model.lora or model.freeze, or remove it";
  return success();
}

struct ChooseStorage : impl::ChooseStoragePassBase<ChooseStorage> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    bool rounds = llvm::any_of(module.getOps<DeviceOp>(), [](DeviceOp device) {
      return traitsOf(device).precision == Precision::Bf16;
    });
    llvm::StringMap<int64_t> bits;
    for (QuantizeWeightsOp request : module.getOps<QuantizeWeightsOp>())
      bits[request.getScope()] = request.getBits();
    llvm::StringMap<WeightUses> uses;
    module.walk([&](ReadOp read) { uses[read.getVariable()].add(read); });
    for (VariableOp weight : module.getOps<VariableOp>()) {
      if (!weight.isParameter() || !uses.contains(weight.getName()) ||
          !weight.getTensorType().getElementType().isF32())
        continue;
      if (Storage storage =
              chooseStorage(weight, uses[weight.getName()], rounds, bits.lookup(weight.getScope()));
          storage != Storage::Exact)
        weight.setStorage(storage);
    }
    for (QuantizeWeightsOp request : llvm::to_vector(module.getOps<QuantizeWeightsOp>())) {
      if (failed(checkRequest(module, request)))
        return signalPassFailure();
      request.erase();
    }
  }
};

} // namespace
} // namespace neb
