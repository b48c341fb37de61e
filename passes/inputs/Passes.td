// Passes that act on what the manifest says of the data.

#ifndef NEB_INPUTS_PASSES_TD
#define NEB_INPUTS_PASSES_TD

include "mlir/Pass/PassBase.td"

def CheckIndicesPass : Pass<"neb-check-indices", "::mlir::ModuleOp"> {
  let summary = "Proves that each index stays inside its table, or has the run check it";
  let description = [{
    The importer notes `neb.bounds` on the indices of each lookup, scatter and loss. This pass finds
    their range from the constants and from the extremes of the data, `in_train` and `in_eval`. A range inside
    the bounds costs nothing, and an index that is sure to occur outside them is an error.

    For any other, the graph gains an output `bad_index/...`: an index that is out of bounds, or
    zero. The runtime stops at one before it updates a weight. Padding that the runtime adds is left
    out, and filler rows are copies of real ones.
  }];
  let dependentDialects = ["::neb::NebDialect"];
}

def DrawMasksPass : Pass<"neb-draw-masks", "::mlir::ModuleOp"> {
  let summary = "Gives a masked language model new masks in every step";
  let description = [{
    Acts on the input that has a `mask_rule`. Training graphs undo the masks that the data holds,
    and draw others from the row keys, as dropout does. Each maskable token is chosen with the
    rule's probability; of those, 80% become the mask token, 10% a random one, and 10% stay.
    Evaluation keeps the data's masks.
  }];
  let dependentDialects = ["::neb::NebDialect"];
}

#endif // NEB_INPUTS_PASSES_TD
