// Passes that change the model itself, as the job asks.

#ifndef NEB_REWRITE_PASSES_TD
#define NEB_REWRITE_PASSES_TD

include "mlir/Pass/PassBase.td"

def LoraPass : Pass<"neb-lora", "::mlir::ModuleOp"> {
  let summary = "Freezes the model and trains low-rank adapters beside its linear layers";
  let description = [{
    Carries out each `neb.lora` op. Each targeted product
    `x W^T` becomes `x W^T + (dropout(x) A^T * alpha / rank) B^T`. As in PEFT, `A` starts uniform
    within `1 / sqrt(inputs)` and `B` at zero, so the model starts unchanged.

    The new weights are `W.lora_A` and `W.lora_B`. Where `W` is stored as `[inputs, outputs]` they
    are stored transposed too, as `W.lora_A_T` and `W.lora_B_T`.
  }];
  let dependentDialects = ["::neb::NebDialect"];
}

def LowRankSplitPass : Pass<"neb-low-rank-split", "::mlir::ModuleOp"> {
  let summary = "Narrows the model at one block, so that little crosses a cut there";
  let description = [{
    Carries out the `neb.low_rank_split` op.
    In that feed-forward block, counted from 1, the first layer's weight `W`
    becomes the product of `W.svd_left`, `W.svd_middle` and `W.svd_right`, which start as its best
    factors of that rank. The residual round the block goes, so that all passes through `rank`
    values a token. The middle factor is marked `cut_here`.

    A pre-norm model is refused: there that residual carries all that the earlier blocks computed.
  }];
  let dependentDialects = ["::neb::NebDialect"];
}

#endif // NEB_REWRITE_PASSES_TD
