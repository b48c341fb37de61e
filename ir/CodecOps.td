// Ops that compress a tensor for a link. Their results are ordinary tensors, so they compose and
// their types bound what crosses. `Decompose.h` defines all but `svd` by primitives.

#ifndef NEB_CODEC_OPS_TD
#define NEB_CODEC_OPS_TD

include "ir/Base.td"

def Neb_NarrowOp : Neb_TensorOp<"narrow", [SameOperandsAndResultShape]> {
  let summary = "Rounds to 16 bits, saturating so that no infinity arises; `convert` widens again";
  let arguments = (ins StaticShapeTensorOf<[F32]>:$input);
  let results = (outs StaticShapeTensorOf<[F16, BF16]>:$result);
  let hasVerifier = 0;
}

def Neb_QuantizeOp : Neb_TensorOp<"quantize"> {
  let summary = "Rounds to 8-bit codes, with a scale for each block of the last axis";
  let description = [{
    `[..., N]` gives codes of `[..., blocks, size]` and scales of `[..., blocks, 1]`, with zeros
    after the last element. An outlier spoils only its own block. A block that is not finite
    stays so.
  }];
  let arguments = (ins StaticShapeTensorOf<[F32]>:$input);
  let results = (outs StaticShapeTensorOf<[I8]>:$codes, StaticShapeTensorOf<[BF16]>:$scales);
}

def Neb_DequantizeOp : Neb_TensorOp<"dequantize"> {
  let summary = "The inverse of `quantize`";
  let arguments = (ins StaticShapeTensorOf<[I8]>:$codes, StaticShapeTensorOf<[BF16]>:$scales);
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
