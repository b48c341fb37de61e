// Writes stages as standard ONNX, which vendors' compilers take.
#pragma once

#include "ir/Ops.h"
#include "support/Error.h"

#include <string>
#include <vector>

namespace neb::onnx_export {

/// The stage as a serialized model with static shapes and no weights.
///
/// Its inputs are the operands that it uses, and then the variables that it reads or adds to. Its
/// outputs are the results, and then the new value of each variable that it stores to.
/// docs/reference/formats.md gives their names.
///
/// ONNX has no SVD, so a stage with one gives two models. The first ends at the SVD's operand, and
/// the second starts from its results.
Result<std::vector<std::string>> exportStage(StageOp stage);

} // namespace neb::onnx_export
