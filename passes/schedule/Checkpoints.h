// Where a forward pass that will be recomputed keeps its activations. `neb-recompute` chooses
// among a segment's ops, and the planner's search among the nodes of a candidate.
#pragma once

#include "passes/analysis/Provenance.h"

namespace neb {

/// The moment after one op of a forward pass.
struct ForwardPoint {
  double aliveBytes = 0; ///< Of the activations that later ops need.
  double savedBytes = 0; ///< Of those so far that the backward pass needs.
};

/// What is taken to cross a narrow point: the median size of the activations that are not tiny.
double typicalBoundaryBytes(GraphOp graph, const Provenance &provenance);

/// Calls `visit` after each of the `forward` ops.
void walkForward(
    llvm::ArrayRef<mlir::Operation *> forward, llvm::ArrayRef<mlir::Operation *> backward,
    const Provenance &provenance,
    llvm::function_ref<void(mlir::Operation *, ForwardPoint, llvm::ArrayRef<mlir::Value> alive)>
        visit);

/// The positions among `points` that end a stretch, each where least is alive. Longer stretches
/// take more memory themselves, and leave fewer boundaries to keep for each micro-batch in flight.
llvm::SmallVector<size_t> chooseCheckpoints(llvm::ArrayRef<ForwardPoint> points,
                                            double boundaryBytes, int64_t inFlight);

/// The micro-batches in flight that checkpoints are spaced for, whatever a device's window will be.
inline int64_t usualInFlight(int64_t microBatches, size_t segments) {
  return std::min<int64_t>(microBatches, segments);
}

} // namespace neb
