#include "passes/precision/Weights.h"

#include "ir/Builder.h"
#include "passes/Passes.h"
#include "passes/Placement.h"
#include "passes/precision/Attributes.h"

using namespace mlir;

namespace neb {
namespace {

/// Where the program touches one weight.
struct Accesses {
  SmallVector<ReadOp> reads; ///< Outside the update.
  SmallVector<WriteOp> writes;

  auto users() const {
    SmallVector<Operation *> all;
    for (ReadOp read : reads)
      llvm::append_range(all, read->getUsers());
    return all;
  }
};

bool isRounding(Operation *op) {
  return isa<ConvertOp>(op) && elementTypeOf(op->getResult(0)).isBF16();
}

void addRoundedCopy(VariableOp weight, const Accesses &accesses, SymbolTable &symbols) {
  PlacingBuilder placing(weight.getContext());
  OpBuilder ops(weight.getContext());
  auto copy = VariableOp::create(
      ops, weight.getLoc(), VariableKind::State, (weight.getName() + ".bf16").str(),
      weight.getTensorType().clone(ops.getBF16Type()), weight.getCloudAttr(), weight.getNameAttr());
  copy->setAttr(kRoundedAttr, ops.getUnitAttr());
  symbols.insert(copy, std::next(Block::iterator(weight)));

  for (Operation *rounding : llvm::filter_to_vector(accesses.users(), isRounding)) {
    placing.setInsertionPoint(rounding);
    placing.place = placeOf(rounding);
    rounding->getResult(0).replaceAllUsesWith(Builder(placing, rounding->getLoc()).read(copy));
  }
  for (WriteOp write : accesses.writes) {
    ops.setInsertionPoint(write);
    Builder b(ops, write.getLoc());
    b.create<WriteOp>(b.convert(write.getValue(), ops.getBF16Type()), copy.getName());
  }
}

/// Its only other users may be lookups, as of an embedding that is tied to the head.
void storeRounded(VariableOp weight, const Accesses &accesses) {
  PlacingBuilder ops(weight.getContext());
  weight.setType(weight.getTensorType().clone(ops.getBF16Type()));
  weight->setAttr(kRoundedAttr, ops.getUnitAttr());
  for (Operation *user : accesses.users()) {
    Value result = user->getResult(0);
    if (isRounding(user)) {
      result.replaceAllUsesWith(user->getOperand(0));
      continue;
    }
    result.setType(typeOf(result).clone(ops.getBF16Type()));
    ops.setInsertionPointAfter(user);
    ops.place = placeOf(user);
    Value wide = Builder(ops, user->getLoc()).convert(result, ops.getF32Type());
    result.replaceAllUsesExcept(wide, wide.getDefiningOp());
  }
  for (ReadOp read : accesses.reads)
    read.getResult().setType(weight.getTensorType());
}

} // namespace

void keepWeightsRounded(ModuleOp module, SymbolTable &symbols) {
  DenseMap<StringRef, Accesses> accesses;
  for (GraphOp graph : module.getOps<GraphOp>()) {
    for (ReadOp read : graph.getOps<ReadOp>())
      accesses[read.getVariable()].reads.push_back(read);
    graph.walk([&](WriteOp write) { accesses[write.getVariable()].writes.push_back(write); });
  }
  for (VariableOp weight : llvm::to_vector(module.getOps<VariableOp>())) {
    const Accesses &own = accesses[weight.getName()];
    SmallVector<Operation *> users = own.users();
    if (!weight.isParameter() || !weight.getTensorType().getElementType().isF32() ||
        llvm::none_of(users, isRounding))
      continue;
    if (weight.getKind() == VariableKind::Weight)
      addRoundedCopy(weight, own, symbols);
    else if (llvm::all_of(users, [](Operation *op) { return isRounding(op) || isa<GatherOp>(op); }))
      storeRounded(weight, own);
  }
  for (GraphOp graph : module.getOps<GraphOp>())
    eraseDeadOps(*graph.getBody());
}

} // namespace neb
