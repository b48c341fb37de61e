// Attributes that passes leave on ops for later passes and for backends. None changes a result.
#pragma once

#include <llvm/ADT/StringRef.h>

namespace neb {

/// On a `matmul` of two matrices: `lhs`, as it is stored, often ends in rows of zeros, and so does
/// the result's gradient. A backend may look, and skip them.
constexpr llvm::StringLiteral kZeroTailAttr = "neb.zero_tail";

/// On the ops that make one chunk of logits and its loss, with the chunk's number. They are to run
/// just before that chunk's gradient, so that no two chunks are alive at once.
constexpr llvm::StringLiteral kChunkAttr = "neb.chunk";

/// On the constant one from which the backward pass starts.
constexpr llvm::StringLiteral kSeedAttr = "neb.seed";

} // namespace neb
