// A product of LoRA's rank spends its time on the wide tensor that it reads or writes. So the
// adapters that share an input, as those of queries, keys and values do, go over that tensor
// together. Both functions take products whose factors are rounded already.
#pragma once

#include "ir/Ops.h"

namespace neb {

/// x a and x b become slices of x [a, b], where each is scaled alike and then rounded.
void joinFirstFactors(llvm::ArrayRef<mlir::Operation *> ops);

/// a b + c d becomes [a, c] [b; d], for the terms with which a sum of products starts.
void joinShallowTerms(mlir::Value sum);

} // namespace neb
