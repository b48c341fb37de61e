// Which codec a tensor takes, and how many bytes it then sends.
#pragma once

#include "ir/Ops.h"

#include <set>

namespace neb {

struct CodecPair {
  Codec forward, backward;
};

/// What `auto` chooses from, mildest first, starting with none at all.
llvm::SmallVector<CodecPair> safeCodecs();

/// An `auto` that the planner has not settled is `int8` if the link states a bandwidth.
inline Codec unlessAutomatic(const Codec &codec, bool hasBandwidth) {
  return codec.automatic ? Codec{.format = hasBandwidth ? NumberFormat::Int8 : NumberFormat::Fp32}
                         : codec;
}

/// The codec of a link for activations (`Phase::Forward`) or gradients at a step.
Codec codecOf(LinkOp link, Phase phase, int64_t step = 0);

/// The steps from which some link has other codecs, in order.
std::set<int64_t> phaseStepsOf(mlir::ModuleOp module);

/// Writes each link's codecs as `choose` gives them for a direction and a step.
void settleCodecs(LinkOp link, llvm::function_ref<Codec(Phase, int64_t step)> choose);

/// What `tensor`, an activation or its gradient, takes on a link with this codec: the same, a
/// milder one, or none. An activation and its gradient are treated alike, so the first may stand
/// for both.
Codec codecFor(const Codec &codec, mlir::Value tensor);

/// What an evaluation takes on a link that trains with `codec`. Its error moves a loss by about a
/// hundred-thousandth.
Codec codecForEvaluation(const Codec &codec);

/// About what share of a wide tensor's bytes the codec sends, after packing and without padding.
double estimateRatio(const Codec &codec);

/// The same share in memory, where codes and flags take a byte each.
inline double estimateUnpackedRatio(const Codec &codec) {
  return std::max(0.25, estimateRatio(codec));
}

/// About how many bytes `tensor` sends on a link with this codec. It applies `codecFor`.
double estimateBytes(const Codec &codec, mlir::Value tensor);

/// About how many bytes a transfer between stages sends. The runtime packs integers by their range,
/// so codes, masks and token ids take less than their type says.
double estimateBytes(TransferOp transfer);
/// The same in bits, for each element of a part that a codec sends, if its quantizer has `step`.
double estimateBits(mlir::Value part, std::optional<double> step = std::nullopt);

// The shapes of what crosses.

/// How many values of a token share a scale. A power of two.
int64_t blockSizeFor(int64_t width);

/// How many of `available` values, or singular values, the codec's reduction keeps.
int64_t keptOf(const Codec &codec, int64_t available);

} // namespace neb
