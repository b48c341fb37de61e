#include "passes/precision/Roundings.h"

#include "ir/Builder.h"
#include "ir/Widening.h"
#include "passes/Passes.h"
#include "passes/precision/Storage.h"

using namespace mlir;

namespace neb {

bool isVariable(Value value) {
  Operation *source = value.getDefiningOp();
  return isView(source) ? isVariable(source->getOperand(0)) : isa<ReadOp>(source);
}

Value Roundings::rounded(Value value, Operation *user) {
  if (Value known = roundings.lookup(value))
    return known;
  Operation *source = value.getDefiningOp();
  Value input =
      isView(source) && !isKeptTranspose(source) ? rounded(source->getOperand(0), user) : value;
  bool isShared = !isVariable(value);
  isShared ? ops.setInsertionPointAfter(source) : ops.setInsertionPoint(user);
  ops.place = placeOf(isShared ? source : user);
  Value result;
  if (input == value) {
    result = Builder(ops, value.getLoc()).convert(value, ops.getBF16Type());
  } else {
    Operation *view = ops.clone(*source);
    view->setOperand(0, input);
    result = view->getResult(0);
    result.setType(typeOf(value).clone(ops.getBF16Type()));
  }
  if (isShared)
    roundings[value] = result;
  return result;
}

void Roundings::readRounded(OpOperand &use) {
  Operation *user = use.getOwner();
  Value saved = rounded(use.get(), user);
  ops.setInsertionPoint(user);
  ops.place = placeOf(user);
  use.set(Builder(ops, user->getLoc()).convert(saved, ops.getF32Type()));
}

void Roundings::saveRounded(Value value) {
  for (OpOperand &use : llvm::make_early_inc_range(value.getUses()))
    if (Operation *user = use.getOwner();
        placeOf(user).phase != Phase::Forward && !isView(user) && factorsOf(user).empty())
      readRounded(use);
}

void Roundings::keepOnlyRounded(Value value) {
  for (OpOperand *use : llvm::to_vector(llvm::make_pointer_range(value.getUses())))
    if (Operation *user = use->getOwner(); isView(user))
      keepOnlyRounded(user->getResult(0));
    else if (!isRounding(user) && !isa<TransferOp>(user))
      readRounded(*use);
}

} // namespace neb
