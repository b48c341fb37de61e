#include "passes/autodiff/Chunks.h"

#include "passes/Placement.h"

#include <map>

using namespace mlir;

namespace neb {

static bool isForward(Operation *op) { return placeOf(op).phase == Phase::Forward; }

/// The first op of the backward pass that reads a result of `ops`, or null.
static Operation *firstBackwardUser(ArrayRef<Operation *> ops) {
  Operation *first = nullptr;
  for (Operation *op : ops)
    for (Operation *user : op->getUsers())
      if (!isForward(user) && (!first || user->isBeforeInBlock(first)))
        first = user;
  return first;
}

void moveChunksToTheirGradients(Block &body) {
  std::map<int64_t, SmallVector<Operation *>> chunks;
  llvm::SetVector<Operation *> dependents;
  auto willMove = [&](Value value) {
    Operation *source = value.getDefiningOp();
    return source->hasAttr(kChunkAttr) || dependents.contains(source);
  };
  for (Operation &op : body) {
    if (auto index = op.getAttrOfType<IntegerAttr>(kChunkAttr))
      chunks[index.getInt()].push_back(&op);
    else if (isForward(&op) && llvm::any_of(op.getOperands(), willMove))
      dependents.insert(&op);
  }
  if (firstBackwardUser(dependents.getArrayRef()) ||
      llvm::any_of(dependents, llvm::IsaPred<TransferOp>))
    return;
  auto readers = llvm::map_to_vector(llvm::make_second_range(chunks), firstBackwardUser);
  if (readers.empty() || llvm::is_contained(readers, nullptr))
    return;

  Phase phase = placeOf(readers.front()).phase;
  auto move = [&](Operation *op, Block::iterator position) {
    op->moveBefore(&body, position);
    op->removeAttr(kChunkAttr);
    setPlace(op, {placeOf(op).segment, phase});
  };
  for (auto [ops, reader] : llvm::zip_equal(llvm::make_second_range(chunks), readers))
    for (Operation *op : ops)
      move(op, Block::iterator(reader));
  for (Operation *op : dependents)
    move(op, body.end());
}

} // namespace neb
