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

defvar Neb_AttentionInputs = (ins
    Neb_FactorTensor:$query, Neb_FactorTensor:$key, Neb_FactorTensor:$value,
    Optional<Neb_FloatTensor>:$bias, Optional<Neb_KeyTensor>:$dropout_keys,
    Neb_RealAttr:$scale, UnitAttr:$causal, DefaultValuedAttr<Neb_RealAttr, "0.0">:$rate,
    DefaultValuedAttr<I64Attr, "0">:$stream);

defvar Neb_AttentionFormat = [{
  $query `,` $key `,` $value (`bias` $bias^)? (`dropout` $dropout_keys^)? attr-dict `:`
  functional-type(operands, results)
}];

def Neb_AttentionOp : Neb_TensorOp<"attention", [AttrSizedOperandSegments]> {
  let summary = "`dropout(softmax(scale * query x key^T + bias)) x value`";
  let description = [{
    `query` is `[B, H, Q, D]`, `key` is `[B, H, K, D]`, `value` is `[B, H, K, E]`, `bias` is
    `[B, H, Q, K]` (as a rule a broadcast) and the result is `[B, H, Q, E]`. If `causal`, query `i`
    sees the keys up to `i`. Dropout is as `neb.dropout`, and applies if `dropout_keys` is given.
    With `bf16` matrices, the bias and the results are `f32`, and a backend may round probabilities
    and their gradients to `bf16`.
  }];
  let arguments = Neb_AttentionInputs;
  let results = (outs Neb_FloatTensor:$result);
  let assemblyFormat = Neb_AttentionFormat;
}

def Neb_AttentionGradOp : Neb_TensorOp<"attention_grad", [AttrSizedOperandSegments]> {
  let summary = "The gradients of `attention`, which compute its probabilities again";
  let arguments = !con((ins Neb_FactorTensor:$gradient), Neb_AttentionInputs);
  let results = (outs Neb_FloatTensor:$query_gradient, Neb_FloatTensor:$key_gradient,
                      Neb_FloatTensor:$value_gradient, Optional<Neb_FloatTensor>:$bias_gradient);
  let assemblyFormat = !strconcat("$gradient `of` ", Neb_AttentionFormat);
}

#endif // NEB_COMPOSITE_OPS_TD
