// The attributes that passes leave on ops of any kind, for later passes and for backends. The
// dialect verifies their types, and refuses any other `neb.*` attribute.
#pragma once

#include <llvm/ADT/StringRef.h>

namespace neb {

/// A `PlaceAttr`, on each op of a graph between placement and outlining; see `Placement.h`.
constexpr llvm::StringLiteral kPlaceAttr = "neb.place";

/// A string. Until placement, on an op that takes what another model put out: its own model's
/// cloud.
constexpr llvm::StringLiteral kStartsInAttr = "neb.starts_in";

/// A `BoundsAttr`, on a `reshape` that changes nothing: what `neb-check-indices` holds it to.
constexpr llvm::StringLiteral kBoundsAttr = "neb.bounds";

/// A unit, on a `matmul` of two matrices: `lhs`, as it is stored, often ends in rows of zeros, and
/// so does the result's gradient. A backend may look, and skip them.
constexpr llvm::StringLiteral kZeroTailAttr = "neb.zero_tail";

/// A unit, on a product of `f32` whose `rhs` is an `unpack`: a backend may multiply in integers,
/// with an error of about a thousandth of the result.
constexpr llvm::StringLiteral kInIntegersAttr = "neb.in_integers";

/// An integer, on the ops that make one chunk of logits and its loss: the chunk's number. They are
/// to run just before that chunk's gradient, so that no two chunks are alive at once.
constexpr llvm::StringLiteral kChunkAttr = "neb.chunk";

/// A unit, on the constant one from which the backward pass starts.
constexpr llvm::StringLiteral kSeedAttr = "neb.seed";

/// A unit, on each op that serves a codec. A backend must compute those in f32, so that both ends
/// of a link agree.
constexpr llvm::StringLiteral kCodecAttr = "neb.codec";

/// A string, on the module: what `neb-digest` found.
constexpr llvm::StringLiteral kDigestAttr = "neb.digest";

} // namespace neb
