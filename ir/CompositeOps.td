// Ops that backends and gradient rules want whole. `Decompose.h` defines each by primitives.

#ifndef NEB_COMPOSITE_OPS_TD
#define NEB_COMPOSITE_OPS_TD

include "ir/TensorOps.td"

class Neb_ActivationOp<string mnemonic> : Neb_TensorOp<mnemonic, [SameOperandsAndResultType]> {
  let results = (outs Neb_FloatTensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($result)";
}

def Neb_GeluOp : Neb_ActivationOp<"gelu"> {
  let summary = "GELU, by `erf` or, if `approximate`, by `tanh`";
  let arguments = (ins Neb_FloatTensor:$input, UnitAttr:$approximate);
  let hasVerifier = 0;
}

def Neb_SiluOp : Neb_ActivationOp<"silu"> {
  let summary = "`x * sigmoid(x)`";
  let arguments = (ins Neb_FloatTensor:$input);
  let hasVerifier = 0;
}

def Neb_SoftmaxOp : Neb_ActivationOp<"softmax"> {
  let summary = "Softmax over the last axis; a row that is all minus infinity gives zeros";
  let arguments = (ins Neb_FloatTensor:$input);
}

def Neb_LayerNormOp : Neb_TensorOp<"layer_norm",
    [SameOperandsAndResultElementType, AllTypesMatch<["input", "result"]>]> {
  let summary = "Layer normalisation over the last axis; `scale` and `bias` are vectors";
  let arguments = (ins Neb_FloatTensor:$input, Neb_FloatTensor:$scale, Neb_FloatTensor:$bias,
                       Neb_RealAttr:$epsilon);
  let results = (outs Neb_FloatTensor:$result);
}

def Neb_RmsNormOp : Neb_TensorOp<"rms_norm",
    [SameOperandsAndResultElementType, AllTypesMatch<["input", "result"]>]> {
  let summary = "Root-mean-square normalisation over the last axis; `scale` is a vector";
  let arguments = (ins Neb_FloatTensor:$input, Neb_FloatTensor:$scale, Neb_RealAttr:$epsilon);
  let results = (outs Neb_FloatTensor:$result);
}

def Neb_ArgmaxOp : Neb_TensorOp<"argmax"> {
  let summary = "The index of the first largest element along `axis`, which keeps size one";
  let arguments = (ins Neb_NumberTensor:$input, Neb_AxisAttr:$axis);
  let results = (outs StaticShapeTensorOf<[I64]>:$result);
}

def Neb_CrossEntropyOp : Neb_TensorOp<"cross_entropy",
    [AllElementTypesMatch<["logits", "result"]>, AllShapesMatch<["labels", "result"]>]> {
  let summary = "The loss of each label, with classes on the logits' last axis";
  let description = "A negative label is ignored: its loss is zero.";
  let arguments = (ins Neb_FloatTensor:$logits, Neb_IndexTensor:$labels);
  let results = (outs Neb_FloatTensor:$result);
}

def Neb_DropoutOp : Neb_TensorOp<"dropout", [AllTypesMatch<["input", "result"]>]> {
  let summary = "Zeroes elements with probability `rate` and scales the rest to keep the mean";
  let description = [{
    `keys` holds a key for each index of the first axis. An element's key is `deriveKey` of
    `support/Random.h`, chained from that over `stream` and then over its index along each later
    axis. So the mask is the same in every bucket and micro-batch, and is never stored.
  }];
  let arguments = (ins Neb_FloatTensor:$input, Neb_KeyTensor:$keys, Neb_RealAttr:$rate,
                       I64Attr:$stream);
  let results = (outs Neb_FloatTensor:$result);
}

def Neb_RotaryOp : Neb_TensorOp<"rotary", [SameOperandsAndResultType]> {
  let summary = "Rotary position embedding, which pairs the two halves of the last axis";
  let description = [{
    With `x`, `cos` and `sin` each cut into halves, it gives `x1 cos1 - x2 sin1` and then
    `x2 cos2 + x1 sin2`. The tables are as a rule broadcasts. `transposed` gives the transposed map,
    which is the gradient: `x1 cos1 + x2 sin2` and `x2 cos2 - x1 sin1`.
  }];
  let arguments = (ins Neb_FloatTensor:$input, Neb_FloatTensor:$cos, Neb_FloatTensor:$sin,
                       UnitAttr:$transposed);
  let results = (outs Neb_FloatTensor:$result);
  let assemblyFormat = "operands attr-dict `:` type($result)";
}

defvar Neb_AttentionInputs = (ins
    Neb_FactorTensor:$query, Neb_FactorTensor:$key, Neb_FactorTensor:$value,
    Optional<Neb_FloatTensor>:$bias, Optional<Neb_KeyTensor>:$dropout_keys);

defvar Neb_AttentionSettings = (ins
    Neb_RealAttr:$scale, UnitAttr:$causal, DefaultValuedAttr<Neb_RealAttr, "0.0">:$rate,
    DefaultValuedAttr<I64Attr, "0">:$stream, DefaultValuedAttr<Neb_NaturalAttr, "0">:$window,
    DefaultValuedAttr<Neb_RealAttr, "0.0">:$cap);

defvar Neb_AttentionFormat = "$query `,` $key `,` $value (`bias` $bias^)? (`dropout` $dropout_keys^)? ";
defvar Neb_AttentionTypes = "attr-dict `:` functional-type(operands, results)";

def Neb_AttentionOp : Neb_TensorOp<"attention", [AttrSizedOperandSegments]> {
  let summary = "`dropout(softmax(scale * query x key^T + bias)) x value`";
  let description = [{
    `query` is `[B, H, Q, D]`, `key` is `[B, G, K, D]`, `value` is `[B, G, K, E]`, `bias` is
    `[B, H, Q, K]` (as a rule a broadcast) and the result is `[B, H, Q, E]`. Each run of `H / G` heads
    shares one head of keys and values.

    If `causal`, query `i` sees the keys up to `i`. With a `window`, it sees only those that are less
    than that far from `i`. With a `cap`, a scaled product `s` becomes `cap * tanh(s / cap)` before
    the bias. Dropout is as `neb.dropout`, and applies if `dropout_keys` is given.

    `log_sum_exp` is `[2, B, H, Q]`: that of each query's scores, as two terms so that a mask's huge
    scores cost it no digits. They are the largest score, and the log-sum-exp of the scores less
    that. A query that sees nothing has the lowest `f32` and zero. The first term counts as a
    constant in the gradient.

    With `bf16` matrices, the bias and `log_sum_exp` are `f32`, and a backend may round probabilities
    and their gradients to `bf16`. The result is `f32`, or else rounded to `bf16`. With that one, a
    backend may also add the two terms of `log_sum_exp`, so the bias must be -10,000 or more.
  }];
  let arguments = !con(Neb_AttentionInputs, Neb_AttentionSettings);
  let results = (outs Neb_FactorTensor:$result, Optional<Neb_FloatTensor>:$log_sum_exp);
  let assemblyFormat = !strconcat(Neb_AttentionFormat, Neb_AttentionTypes);
}

def Neb_AttentionGradOp : Neb_TensorOp<"attention_grad", [AttrSizedOperandSegments]> {
  let summary = "The gradients of `attention`, which compute its probabilities again";
  let description = [{
    The keys' and values' gradients have a head for each head of queries, to be summed afterwards.
    Two operands that follow from the others spare a backend a pass over the keys: that attention's
    `log_sum_exp`, and `mean_gradient` of `[B, H, Q, 1]`, the sum of `gradient` times its result.
    If the log-sum-exp has a gradient too, `mean_gradient` is less by that.

    Vendors' libraries take another form, which has that result as `output` in place of
    `mean_gradient`. Its gradients have their operands' shapes, and may be rounded as `attention`'s
    result is.
  }];
  let arguments = !con((ins Neb_FactorTensor:$gradient), Neb_AttentionInputs,
                       (ins Optional<Neb_FloatTensor>:$log_sum_exp,
                            Optional<Neb_FloatTensor>:$mean_gradient,
                            Optional<Neb_FactorTensor>:$output), Neb_AttentionSettings);
  let results = (outs Neb_FactorTensor:$query_gradient, Neb_FactorTensor:$key_gradient,
                      Neb_FactorTensor:$value_gradient, Optional<Neb_FloatTensor>:$bias_gradient);
  let assemblyFormat = !strconcat("$gradient `of` ", Neb_AttentionFormat,
                                  "(`given` $log_sum_exp^)? (`,` $mean_gradient^)? ",
                                  "(`output` $output^)? ", Neb_AttentionTypes);
}

def Neb_RoutedMatmulOp : Neb_TensorOp<"routed_matmul", [AllElementTypesMatch<["lhs", "rhs"]>]> {
  let summary = "Multiplies each row by the one of several matrices that it has chosen";
  let description = [{
    Row `i` of `lhs`, `[M, K]`, takes matrix `choices[i]` of `rhs`, `[E, K, N]`, as a `gather` would.
    The rest is as in `matmul`. This is the product of a mixture of experts: its work does not grow
    with `E`, and any number of rows may choose one matrix.
  }];
  let arguments = (ins Neb_FactorTensor:$lhs, Neb_FactorTensor:$rhs, Neb_IndexTensor:$choices,
                       UnitAttr:$transpose_rhs);
  let results = (outs Neb_FloatTensor:$result);
}

def Neb_RoutedOuterOp : Neb_TensorOp<"routed_outer", [AllElementTypesMatch<["lhs", "rhs"]>]> {
  let summary = "The gradient of the matrices of `routed_matmul`";
  let description = [{
    Matrix `e` of the result, `[E, K, N]`, is `lhs^T x rhs` over those rows of `[M, K]` and `[M, N]`
    that have chosen `e`.
  }];
  let arguments = (ins Neb_FactorTensor:$lhs, Neb_FactorTensor:$rhs, Neb_IndexTensor:$choices);
  let results = (outs Neb_FloatTensor:$result);
}

def Neb_MatrixScanOp : Neb_TensorOp<"matrix_scan",
    [SameOperandsAndResultElementType, AllTypesMatch<["terms", "result"]>]> {
  let summary = "`result[b, i] = terms[b, i] + factors[b, i] x result[b, i - 1]`";
  let description = [{
    `factors` is `[B, N, D, D]` and `terms` is `[B, N, D, E]`. With `reverse` it runs from the end, by
    the transposed factors.
  }];
  let arguments = (ins Neb_FloatTensor:$factors, Neb_FloatTensor:$terms, UnitAttr:$reverse);
  let results = (outs Neb_FloatTensor:$result);
}

defvar Neb_DeltaInputs = (ins Neb_FloatTensor:$query, Neb_FloatTensor:$key, Neb_FloatTensor:$value,
                              Neb_FloatTensor:$decay, Neb_FloatTensor:$strength);

def Neb_GatedDeltaOp : Neb_TensorOp<"gated_delta",
    [SameOperandsAndResultElementType, AllTypesMatch<["value", "result"]>]> {
  let summary = "Linear attention by the gated delta rule (Yang, Kautz and Hatamizadeh 2024)";
  let description = [{
    `query` and `key` are `[B, H, L, D]`, `value` is `[B, H, L, E]`, and the other two are
    `[B, H, L, 1]`. Each head has a state `S` of `[D, E]`, which starts as zeros. At each position
    `S` is multiplied by `exp(decay)`, gains `strength key^T (value - key S)`, and gives `query S`.
  }];
  let arguments = Neb_DeltaInputs;
  let results = (outs Neb_FloatTensor:$result);
}

def Neb_GatedDeltaGradOp : Neb_TensorOp<"gated_delta_grad", [SameOperandsAndResultElementType]> {
  let summary = "The gradients of `gated_delta`, which compute its states again";
  let arguments = !con((ins Neb_FloatTensor:$gradient), Neb_DeltaInputs);
  let results = (outs Neb_FloatTensor:$query_gradient, Neb_FloatTensor:$key_gradient,
                      Neb_FloatTensor:$value_gradient, Neb_FloatTensor:$decay_gradient,
                      Neb_FloatTensor:$strength_gradient);
}

#endif // NEB_COMPOSITE_OPS_TD
