// What the rewrites learn about weights, and say about those that they add.
#pragma once

#include <llvm/ADT/StringRef.h>

namespace neb {

/// On a weight that the model does not store: it starts uniform between this bound and its
/// negative.
constexpr llvm::StringLiteral kUniformAttr = "neb.uniform";

/// On a weight that was drawn at random, and so has nothing to adapt, or that is the task's head.
/// It trains in full beside LoRA.
constexpr llvm::StringLiteral kFreshAttr = "neb.fresh";

/// On a factor of a weight that the model stores and the module no longer has: a dictionary of that
/// `weight`'s name, its `shape`, and which `factor` this is: "left", "middle" or "right".
constexpr llvm::StringLiteral kSvdFactorAttr = "neb.svd_factor";

/// On the first weight after a narrow point that a rewrite made for a cut.
constexpr llvm::StringLiteral kCutHereAttr = "neb.cut_here";

} // namespace neb
