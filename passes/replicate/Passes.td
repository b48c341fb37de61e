// Passes for data parallelism: between a cloud's replicas, and between clouds.

#ifndef NEB_REPLICATE_PASSES_TD
#define NEB_REPLICATE_PASSES_TD

include "mlir/Pass/PassBase.td"

def SplitBackwardPass : Pass<"neb-split-backward", "::mlir::ModuleOp"> {
  let summary = "Cuts the weight gradients of a cloud with replicas into several stages";
  let description = [{
    The runtime sums an accumulator over the replicas once the stage that adds to it has run. In
    parts, the first gradients travel while the rest are computed. A part takes about an eighth of
    the bytes, and the same accumulators in every bucket.
  }];
  let dependentDialects = ["::neb::NebDialect"];
}

def SliceUpdatePass : Pass<"neb-slice-update", "::mlir::ModuleOp"> {
  let summary = "Has each replica update one slice of every weight";
  let description = [{
    An optimizer treats all elements alike, so its stage is rewritten for flat slices, and marked
    `neb.sliced`. Each slice is a new variable whose `neb.slice_of` names the whole. The runtime
    binds it to the replica's own part, and keeps no more of the optimizer's state than that. The
    accumulators are cleared whole, in a stage that follows.
  }];
  let dependentDialects = ["::neb::NebDialect"];
}

#endif // NEB_REPLICATE_PASSES_TD
