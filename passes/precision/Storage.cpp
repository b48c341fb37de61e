#include "passes/precision/Storage.h"

#include "ir/Builder.h"
#include "ir/Widening.h"
#include "passes/Passes.h"
#include "passes/Placement.h"
#include "support/Packed.h"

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
    // It is rounded in the shape in which it was computed, and so in the same pass.
    Value next = write.getValue();
    if (auto reshape = next.getDefiningOp<ReshapeOp>())
      next = reshape.getInput();
    b.create<WriteOp>(b.reshape(b.convert(next, ops.getBF16Type()), shapeOf(write.getValue())),
                      copy.getName());
  }
}

/// The type in which `weight` holds values of the type `wide`: all of them, or some of its rows.
RankedTensorType heldType(VariableOp weight, RankedTensorType wide) {
  mlir::Builder types(weight);
  if (int bits = weight.getPackedBits())
    return RankedTensorType::get(packedSpec(specOf(wide), bits).shape, types.getI8Type());
  return wide.clone(weight.getStorage() == Storage::Rounded ? types.getBF16Type()
                                                            : *weight.getFileType());
}

/// A lookup widens only the rows that it takes, and a product does so as it goes.
void holdNarrow(VariableOp weight, const Accesses &accesses) {
  PlacingBuilder ops(weight.getContext());
  auto narrow = [&](Value value) {
    RankedTensorType wide = typeOf(value);
    auto uses = llvm::to_vector(llvm::make_pointer_range(value.getUses()));
    value.setType(heldType(weight, wide));
    auto widen = [&](Type element) -> Value {
      ops.setInsertionPointAfterValue(value);
      ops.place = placeOf(value);
      Builder b(ops, value.getLoc());
      if (int bits = weight.getPackedBits())
        return b.create<UnpackOp>(wide.clone(element), value, bits);
      return b.convert(value, element);
    };
    Value exact = widen(ops.getF32Type()), rounded = widen(ops.getBF16Type());
    for (OpOperand *use : uses) {
      if (isRounding(use->getOwner()))
        use->getOwner()->getResult(0).replaceAllUsesWith(rounded);
      if (!isLookup(*use) || !value.getDefiningOp<ReadOp>())
        use->set(exact);
    }
  };
  for (ReadOp read : accesses.reads) {
    for (OpOperand &use : read->getUses())
      if (isLookup(use))
        narrow(use.getOwner()->getResult(0));
    narrow(read);
  }
  weight.setType(heldType(weight, weight.getTensorType()));
}

/// Whether a weight's device has a use for its storage.
bool suits(VariableOp weight, const Accesses &accesses, ArrayRef<Traits> traits) {
  if (weight.getStorage() == Storage::WithRoundedCopy || accesses.reads.empty())
    return llvm::any_of(accesses.users(), isRounding);
  const Traits &own = traits[placeOf(ReadOp(accesses.reads.front()).getOperation()).segment];
  return weight.getStorage() == Storage::Rounded ? own.precision == Precision::Bf16
                                                 : own.widensWeights;
}

} // namespace

MutableArrayRef<OpOperand> factorsOf(Operation *op) {
  size_t count = isa<MatmulOp, RoutedMatmulOp, RoutedOuterOp>(op) ? 2
                 : isa<AttentionOp>(op)                           ? 3
                 : isa<AttentionGradOp>(op)                       ? 4
                                                                  : 0;
  return op->getOpOperands().take_front(count);
}

void applyStorage(ModuleOp module, SymbolTable &symbols, ArrayRef<Traits> traits) {
  auto held = llvm::filter_to_vector(module.getOps<VariableOp>(), [](VariableOp variable) {
    return variable.getStorage() != Storage::Exact;
  });
  if (held.empty())
    return;
  DenseMap<StringRef, Accesses> accesses;
  for (GraphOp graph : module.getOps<GraphOp>()) {
    for (ReadOp read : graph.getOps<ReadOp>())
      accesses[read.getVariable()].reads.push_back(read);
    graph.walk([&](WriteOp write) { accesses[write.getVariable()].writes.push_back(write); });
  }
  for (VariableOp weight : held) {
    const Accesses &own = accesses[weight.getName()];
    if (!suits(weight, own, traits))
      weight.setStorage(Storage::Exact);
    else if (weight.getStorage() == Storage::WithRoundedCopy)
      addRoundedCopy(weight, own, symbols);
    else
      holdNarrow(weight, own);
  }
  for (GraphOp graph : module.getOps<GraphOp>())
    eraseDeadOps(*graph.getBody());
}

} // namespace neb
