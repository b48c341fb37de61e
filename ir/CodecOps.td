// Ops that compress a tensor, mostly for a link. Their results are ordinary tensors, so they compose
// and their types bound what crosses. `DefineCodecs.h` defines all but `svd` by primitives.

#ifndef NEB_CODEC_OPS_TD
#define NEB_CODEC_OPS_TD

include "ir/Base.td"

def Neb_NarrowOp : Neb_TensorOp<"narrow", [SameOperandsAndResultShape]> {
  let summary = "Rounds to 16 bits, saturating so that no infinity arises; `convert` widens again";
  let arguments = (ins StaticShapeTensorOf<[F32]>:$input);
  let results = (outs StaticShapeTensorOf<[F16, BF16]>:$result);
  let hasVerifier = 0;
}

def Neb_RotateOp : Neb_TensorOp<"rotate", [SameOperandsAndResultType]> {
  let summary = "Spreads each value over the last axis, whose size is a power of two";
  let description = [{
    It flips a fixed choice of signs and applies the orthonormal Hadamard transform, so lengths
    stay and no value stands out. `inverse` undoes it.
  }];
  let arguments = (ins StaticShapeTensorOf<[F32]>:$input, UnitAttr:$inverse);
  let results = (outs StaticShapeTensorOf<[F32]>:$result);
  let assemblyFormat = "$input attr-dict `:` type($result)";
}

def Neb_QuantizeOp : Neb_TensorOp<"quantize"> {
  let summary = "Rounds to integer codes, with a scale for each block: a run of the last axis";
  let description = [{
    `[..., size]` gives codes of that shape and scales of `[..., 1]`. A scale is the step between
    codes: the block's greatest magnitude times the scalar `step`, with four significant bits so that
    it packs well. `quantizerStep` of `support/Codec.h` gives the `step` for a number of bits, and
    that for 8 is the finest. With `keys`, one for each row of the first axis, rounding is
    stochastic: an element's draw follows from its row's key, `stream` and its index. A block of
    zeros has scale and codes zero, as has any under a `step` of zero. A block that is not finite
    stays so.
  }];
  let arguments = (ins StaticShapeTensorOf<[F32]>:$input, StaticShapeTensorOf<[F32]>:$step,
                       Optional<Neb_KeyTensor>:$keys, DefaultValuedAttr<I32Attr, "0">:$stream);
  let results = (outs StaticShapeTensorOf<[I8]>:$codes, StaticShapeTensorOf<[BF16]>:$scales);
}

def Neb_DequantizeOp : Neb_TensorOp<"dequantize"> {
  let summary = "The inverse of `quantize`";
  let description = [{
    Given the same `keys` and `stream`, it takes the rounding's random draws out again. The error
    then has mean zero, and is at most half a step.
  }];
  let arguments = (ins StaticShapeTensorOf<[I8]>:$codes, StaticShapeTensorOf<[BF16]>:$scales,
                       Optional<Neb_KeyTensor>:$keys, DefaultValuedAttr<I32Attr, "0">:$stream);
  let results = (outs StaticShapeTensorOf<[F32]>:$result);
}

def Neb_UnpackOp : Neb_TensorOp<"unpack"> {
  let summary = "The values of a frozen weight that is held in `bits` bits, 8 or 4";
  let description = [{
    The input's last axis holds whole blocks, as `support/Packed.h` lays them out, and the result has
    32 values for each. They are exact in `f32`, and rounded in `bf16`. A backend is to run this
    inside a product that takes the result, and never to hold all of that.
  }];
  let arguments = (ins StaticShapeTensorOf<[I8]>:$input, I32Attr:$bits);
  let results = (outs StaticShapeTensorOf<[F32, BF16]>:$result);
}

def Neb_TopKOp : Neb_TensorOp<"top_k"> {
  let summary = "The `k` values of greatest magnitude on the last axis, and where they stand";
  let description = [{
    `[..., N]` gives `values` of `[..., k]`, in their order in the input, and the mask `kept` of
    `[..., N]`. Magnitudes count in 65,535ths of the greatest, rounded up, and the earlier of two
    equals wins. Zeros are never kept, so `values` may end in zeros. What is not finite wins.
  }];
  let arguments = (ins StaticShapeTensorOf<[F32]>:$input);
  let results = (outs StaticShapeTensorOf<[F32]>:$values, Neb_BoolTensor:$kept);
}

def Neb_SpreadOp : Neb_TensorOp<"spread"> {
  let summary = "The inverse of `top_k`: puts the values back, with zeros between them";
  let arguments = (ins StaticShapeTensorOf<[F32]>:$values, Neb_BoolTensor:$kept);
  let results = (outs StaticShapeTensorOf<[F32]>:$result);
}

def Neb_SvdOp : Neb_TensorOp<"svd"> {
  let summary = "The best factors of rank `k` of each matrix";
  let description = [{
    `[B, M, N]` gives `left` of `[B, M, k]`, descending `values` of `[B, k]` and `right` of
    `[B, k, N]`, whose product is nearest to the input. The vectors have length one, or at most one
    where their value is zero; their signs are the backend's. An input that is not finite is an
    error at run time.
  }];
  let arguments = (ins StaticShapeTensorOf<[F32]>:$input);
  let results = (outs StaticShapeTensorOf<[F32]>:$left, StaticShapeTensorOf<[F32]>:$values,
                      StaticShapeTensorOf<[F32]>:$right);
}

#endif // NEB_CODEC_OPS_TD
