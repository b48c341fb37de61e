// The values that the low-rank split's factors start from.
#pragma once

#include "bundle/Weights.h"

namespace neb::bundle {

/// Reads what `readModel` does, and also each variable of `module` that is marked as a factor of
/// one of the model's weights.
ModelReader withSvdFactors(ModelReader readModel, mlir::ModuleOp module);

} // namespace neb::bundle
