#include "passes/schedule/Checkpoints.h"

#include "passes/Cost.h"
#include "passes/Passes.h"
#include "passes/Placement.h"

#include <cmath>

using namespace mlir;

namespace neb {

static bool isActivation(Value value, const Provenance &provenance) {
  return !isView(value.getDefiningOp()) && provenance[value].learned && provenance[value].data;
}

double typicalBoundaryBytes(GraphOp graph, const Provenance &provenance) {
  std::vector<double> sizes;
  for (Operation &op : *graph.getBody())
    for (Value result : op.getResults())
      if (placeOf(&op).phase == Phase::Forward && isActivation(result, provenance))
        sizes.push_back(bytesOf(result));
  double least = llvm::sum_of(sizes) / 8 / std::max<size_t>(1, sizes.size());
  std::erase_if(sizes, [&](double size) { return size < least; });
  llvm::sort(sizes);
  return sizes.empty() ? 0 : sizes[sizes.size() / 2];
}

void walkForward(ArrayRef<Operation *> forward, ArrayRef<Operation *> backward,
                 const Provenance &provenance,
                 function_ref<void(Operation *, ForwardPoint, ArrayRef<Value>)> visit) {
  DenseSet<Value> saved;
  for (Operation *op : backward)
    for (Value operand : op->getOperands())
      saved.insert(viewedValue(operand));
  DenseMap<Value, size_t> lastUses;
  for (auto [index, op] : llvm::enumerate(forward))
    for (Value operand : op->getOperands())
      lastUses[viewedValue(operand)] = index;

  ForwardPoint point;
  SmallVector<Value> alive;
  for (auto [index, op] : llvm::enumerate(forward)) {
    for (Value result : op->getResults()) {
      if (!isActivation(result, provenance))
        continue;
      alive.push_back(result);
      point.savedBytes += saved.contains(result) ? bytesOf(result) : 0;
    }
    llvm::erase_if(alive, [&](Value value) { return lastUses.lookup(value) <= index; });
    point.aliveBytes = llvm::sum_of(llvm::map_range(alive, bytesOf), 0.0);
    visit(op, point, alive);
  }
}

SmallVector<size_t> chooseCheckpoints(ArrayRef<ForwardPoint> points, double boundaryBytes,
                                      int64_t inFlight) {
  SmallVector<size_t> ends;
  double total = points.empty() ? 0 : points.back().savedBytes;
  double stretch = std::sqrt(total * boundaryBytes * inFlight);
  auto after = [&](double bytes) {
    return std::ranges::upper_bound(points, bytes, {}, &ForwardPoint::savedBytes);
  };
  for (double start = 0; stretch > 0 && start + stretch < total;) {
    const ForwardPoint *first = after(start + stretch / 2);
    const ForwardPoint *end = std::ranges::min_element(
        first, std::max(first + 1, after(start + 1.5 * stretch)), {},
        [&](const ForwardPoint &other) {
          return std::pair(other.aliveBytes, std::abs(other.savedBytes - start - stretch));
        });
    // Nothing after it would be recomputed from it.
    if (end->savedBytes == total)
      break;
    ends.push_back(end - points.begin());
    start = end->savedBytes;
  }
  return ends;
}

} // namespace neb
