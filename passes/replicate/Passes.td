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

def ExchangeUpdatesPass : Pass<"neb-exchange-updates", "::mlir::ModuleOp"> {
  let summary = "Keeps clouds that each train the whole model in step";
  let description = [{
    Each cloud has its own copy of every variable, with the same `neb.name`, and its own update
    graph. The links' `backward` codec compresses what crosses.

    To sync every step, a graph before the updates replaces each accumulator by its sum over the
    clouds. To sync less often, a graph after them, with a `neb.period`, averages how far each
    cloud's weights have moved from their *anchor*, the weights of the last sync. The anchor takes a
    step of SGD with Nesterov momentum along that, and all clouds go on from there, as in DiLoCo.
  }];
  let options = [
    Option<"syncEvery", "sync-every", "int64_t", "1", "Steps between exchanges">,
    Option<"outerLearningRate", "outer-learning-rate", "double", "1", "Of the anchor's step">,
    Option<"outerMomentum", "outer-momentum", "double", "0", "Of the anchor's step">
  ];
  let dependentDialects = ["::neb::NebDialect"];
}

#endif // NEB_REPLICATE_PASSES_TD
