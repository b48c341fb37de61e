// Passes that turn what an exporter wrote into the form that the later passes expect.

#ifndef NEB_SIMPLIFY_PASSES_TD
#define NEB_SIMPLIFY_PASSES_TD

include "mlir/Pass/PassBase.td"

def SimplifyPass : Pass<"neb-simplify", "::mlir::ModuleOp"> {
  let summary = "Folds constants and removes what changes nothing";
  let description = [{
    In each forward graph, small constants fold and neutral operands vanish. Chains of reshapes,
    transposes and broadcasts merge, and a broadcast sinks below elementwise ops, so that a mask is
    computed at its smallest shape. A transpose becomes a flag of its matrix product, a product
    between two reshapes keeps its leading axes, and a gather of consecutive indices becomes a
    slice. Equal ops merge, and ops and variables that nothing uses go.
  }];
  let dependentDialects = ["::neb::NebDialect"];
}

def RaisePass : Pass<"neb-raise", "::mlir::ModuleOp"> {
  let summary = "Finds the composite ops that exporters write as loose arithmetic";
  let description = [{
    Raises softmax, layer and RMS norm, both GELUs, SiLU, rotary embedding and attention in simplified
    forward graphs, by their structure alone. Attention takes in its scales, soft cap, masks, dropout
    and repeated keys. Where its bias blocks every later key, it becomes `causal`. Where that blocks
    every distant key, it gets a `window`. Only the rest of the bias is kept.

    A score of -10000 or less counts as blocked. So a query whose every key is blocked, as that of a
    padding token may be, can get another finite result than the loose ops gave.
  }];
  let dependentDialects = ["::neb::NebDialect"];
}

#endif // NEB_SIMPLIFY_PASSES_TD
