// Decides what is to be done with each tensor that crosses a link.
#pragma once

#include "passes/Placement.h"
#include "passes/analysis/Padding.h"
#include "passes/compress/Statistics.h"
#include "support/Codec.h"

namespace neb {

struct Crossing {
  TransferOp transfer;
  LinkOp link;
  CrossingId id;
  /// If the link adapts, the strongest that it may take.
  Codec codec;
  Padding padding; ///< Its mask is null unless padding is to be zeroed.
  /// Its quantizer's step, as a multiple of its codec's.
  double coarseness = 1;
};

/// Those of a training graph, in its order.
mlir::FailureOr<llvm::SmallVector<Crossing>> findCrossings(GraphOp graph, const Route &route);

/// Those of an evaluation graph. `trained` are those of a training graph of the same lengths.
llvm::SmallVector<Crossing> findEvaluationCrossings(GraphOp graph,
                                                    llvm::ArrayRef<Crossing> trained);

} // namespace neb
