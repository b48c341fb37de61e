#include "passes/precision/Storage.h"

#include "ir/Builder.h"
#include "passes/Cost.h"
#include "passes/Passes.h"
#include "passes/Placement.h"

using namespace mlir;

namespace neb {

#define GEN_PASS_DEF_CHOOSESTORAGEPASS
#include "passes/Passes.h.inc"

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
  auto copy = VariableOp::create(ops, weight.getLoc(), VariableKind::State,
                                 (weight.getName() + ".bf16").str(),
                                 weight.getTensorType().clone(ops.getBF16Type()),
                                 weight.getDeviceAttr(), weight.getNameAttr());
  copy.setStorage(Storage::Rounded);
  copy.setScope(weight.getScope());
  symbols.insert(copy, std::next(Block::iterator(weight)));
  // Then only the update reads the weight itself.
  if (llvm::all_of(accesses.users(), isRounding))
    weight.setSharding(Sharding::Sliced);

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

bool isLookup(OpOperand &use) {
  return isa<GatherOp>(use.getOwner()) && use.getOperandNumber() == 0;
}

/// A lookup, as of an embedding that is tied to the head, widens only the rows that it takes.
void storeRounded(VariableOp weight, const Accesses &accesses) {
  PlacingBuilder ops(weight.getContext());
  auto narrow = [&](Value value, function_ref<bool(OpOperand &)> needsF32) {
    value.setType(typeOf(value).clone(ops.getBF16Type()));
    ops.setInsertionPointAfterValue(value);
    ops.place = placeOf(value);
    Value wide = Builder(ops, value.getLoc()).convert(value, ops.getF32Type());
    value.replaceUsesWithIf(wide, [&](OpOperand &use) {
      return use.getOwner() != wide.getDefiningOp() && needsF32(use);
    });
  };
  weight.setType(weight.getTensorType().clone(ops.getBF16Type()));
  for (ReadOp read : accesses.reads) {
    narrow(read, [](OpOperand &use) { return !isRounding(use.getOwner()) && !isLookup(use); });
    for (Operation *user : llvm::to_vector(read->getUsers())) {
      if (isRounding(user))
        user->replaceAllUsesWith(read);
      else if (isa<GatherOp>(user))
        narrow(user->getResult(0), [](OpOperand &) { return true; });
    }
  }
}

/// How the model uses one weight.
struct Uses {
  bool inProducts = false;
  /// In anything but products and lookups, which could need all its digits.
  bool elsewhere = false;

  void add(Value weight) {
    for (OpOperand &use : weight.getUses()) {
      if (isView(use.getOwner()))
        add(use.getOwner()->getResult(0));
      else if (use.getOperandNumber() < factorsOf(use.getOwner()).size())
        inProducts = true;
      else
        elsewhere |= !isLookup(use) || !weight.getDefiningOp<ReadOp>();
    }
  }
};

struct ChooseStorage : impl::ChooseStoragePassBase<ChooseStorage> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    auto rounds = [](DeviceOp device) { return traitsOf(device).precision == Precision::Bf16; };
    if (llvm::none_of(module.getOps<DeviceOp>(), rounds))
      return markAllAnalysesPreserved();
    llvm::StringMap<Uses> uses;
    module.walk([&](ReadOp read) { uses[read.getVariable()].add(read); });
    for (VariableOp weight : module.getOps<VariableOp>()) {
      Uses own = uses.lookup(weight.getName());
      if (!own.inProducts || !weight.getTensorType().getElementType().isF32())
        continue;
      if (weight.getKind() == VariableKind::Weight)
        weight.setStorage(Storage::WithRoundedCopy);
      else if (weight.getKind() == VariableKind::Frozen && !own.elsewhere)
        weight.setStorage(Storage::Rounded);
    }
  }
};

} // namespace

MutableArrayRef<OpOperand> factorsOf(Operation *op) {
  size_t count = isa<MatmulOp>(op)          ? 2
                 : isa<AttentionOp>(op)     ? 3
                 : isa<AttentionGradOp>(op) ? 4
                                            : 0;
  return op->getOpOperands().take_front(count);
}

void applyStorage(ModuleOp module, SymbolTable &symbols) {
  DenseMap<StringRef, Accesses> accesses;
  for (GraphOp graph : module.getOps<GraphOp>()) {
    for (ReadOp read : graph.getOps<ReadOp>())
      accesses[read.getVariable()].reads.push_back(read);
    graph.walk([&](WriteOp write) { accesses[write.getVariable()].writes.push_back(write); });
  }
  for (VariableOp weight : llvm::to_vector(module.getOps<VariableOp>())) {
    const Accesses &own = accesses[weight.getName()];
    if (llvm::none_of(own.users(), isRounding))
      weight.setStorage(Storage::Exact);
    else if (weight.getStorage() == Storage::WithRoundedCopy)
      addRoundedCopy(weight, own, symbols);
    else if (weight.getStorage() == Storage::Rounded)
      storeRounded(weight, own);
  }
  for (GraphOp graph : module.getOps<GraphOp>())
    eraseDeadOps(*graph.getBody());
}

} // namespace neb
