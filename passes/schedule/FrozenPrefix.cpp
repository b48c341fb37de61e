#include "passes/schedule/FrozenPrefix.h"

#include "passes/Cost.h"
#include "passes/Passes.h"
#include "passes/Placement.h"
#include "passes/analysis/RowTracer.h"
#include "passes/schedule/Footprint.h"

using namespace mlir;

namespace neb {
namespace {

/// A byte that is kept must save this much arithmetic: what two cores do while a disk reads it.
constexpr double kFlopsPerKeptByte = 1000;

/// The activations that are the same in every step, in the graph's order.
SmallVector<Operation *> findFrozenOps(GraphOp graph, const SymbolTable &symbols,
                                       const Provenance &provenance) {
  DenseSet<Operation *> frozen;
  SmallVector<Operation *> activations;
  auto isFrozen = [&](Operation *op) {
    if (auto input = dyn_cast<InputOp>(op))
      return input.getRole() == InputRole::Data || input.getRole() == InputRole::Mask;
    if (auto read = dyn_cast<ReadOp>(op))
      return llvm::is_contained({VariableKind::Frozen, VariableKind::Buffer},
                                symbols.lookup<VariableOp>(read.getVariable()).getKind());
    return isTensorOp(op) && placeOf(op) == Place() && !op->hasAttr(kCodecAttr) &&
           llvm::all_of(op->getOperands(),
                        [&](Value operand) { return frozen.contains(operand.getDefiningOp()); });
  };
  for (Operation &op : *graph.getBody()) {
    if (!isFrozen(&op))
      continue;
    frozen.insert(&op);
    if (Origin origin = provenance[op.getResult(0)];
        origin.learned && origin.data && !isRepeatedInStages(&op, provenance))
      activations.push_back(&op);
  }
  return activations;
}

/// Calls `visit` for each op that reads `value`, be that through views.
void forEachReader(Value value, const Provenance &provenance,
                   function_ref<void(Operation *)> visit) {
  for (Operation *user : value.getUsers())
    if (isRepeatedInStages(user, provenance))
      forEachReader(user->getResult(0), provenance, visit);
    else
      visit(user);
}

} // namespace

DenseSet<Operation *> findFrozenPrefix(GraphOp graph, const SymbolTable &symbols) {
  Provenance provenance(graph, symbols);
  SmallVector<Operation *> ops = findFrozenOps(graph, symbols, provenance);
  DenseMap<Operation *, size_t> positions;
  for (auto [position, op] : llvm::enumerate(ops))
    positions[op] = position;

  // Of the ends that it could have, the best is as a rule between two layers, where least is alive.
  SmallVector<std::pair<Value, size_t>> alive; // with the position of its last reader
  SmallVector<Value> kept;
  double flops = 0, bestGain = 0;
  size_t end = 0;
  for (auto [position, op] : llvm::enumerate(ops)) {
    for (Value result : op->getResults()) {
      size_t &last = alive.emplace_back(result, position).second;
      forEachReader(result, provenance, [&](Operation *reader) {
        last = std::max(last, positions.lookup_or(reader, ops.size()));
      });
    }
    llvm::erase_if(alive, [&](auto value) { return value.second <= position; });
    auto values = llvm::to_vector(llvm::make_first_range(alive));
    flops += workOf(op).flops;
    if (double gain = flops - kFlopsPerKeptByte * llvm::sum_of(llvm::map_range(values, bytesOf));
        gain > bestGain)
      std::tie(bestGain, end, kept) = std::tuple(gain, position + 1, values);
  }

  int64_t rows = graph.getRows();
  RowTracer tracer(graph);
  auto isByRow = [&](Value value) {
    return rows == 1 || (rows > 1 && sizeOf(value) % rows == 0 &&
                         !tracer.findMixing(value, sizeOf(value) / rows));
  };
  return {ops.begin(), llvm::all_of(kept, isByRow) ? ops.begin() + end : ops.begin()};
}

} // namespace neb
