// Each codec as the ops on the two sides of a link.
#pragma once

#include "ir/Builder.h"

namespace neb {

/// The codec of a link for activations (`Phase::Forward`) or gradients, with `auto` settled.
Codec codecOf(LinkOp link, Phase phase);

/// About what share of a tensor's bytes the codec sends.
double estimateRatio(const Codec &codec);

/// Builds the ops that compress `tensor` and those that restore it, and returns the restored
/// tensor. `send` takes each part that crosses and returns it as received; the ops that use
/// received parts are built by `receiver`. `svd` applies only to tensors of rank 3.
mlir::Value buildCodec(const Codec &codec, mlir::Value tensor, Builder &sender, Builder &receiver,
                       llvm::function_ref<mlir::Value(mlir::Value)> send);

} // namespace neb
