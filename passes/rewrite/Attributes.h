// The attributes through which a job asks for a rewrite, and a rewrite for new weights.
#pragma once

#include <llvm/ADT/StringRef.h>

namespace neb {

/// On a weight that the model does not store: it starts uniform between this bound and its
/// negative.
constexpr llvm::StringLiteral kUniformAttr = "neb.uniform";

} // namespace neb
