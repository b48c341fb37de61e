// What `neb-lower-precision` says of the variables that it rounds.
#pragma once

#include <llvm/ADT/StringRef.h>

namespace neb {

/// On a `bf16` variable that holds a weight's `f32` values, rounded. A frozen weight is stored so.
/// A trained one has a `state` variable beside it, which the runtime fills when it loads the weight
/// and the update keeps current.
constexpr llvm::StringLiteral kRoundedAttr = "neb.rounded";

} // namespace neb
