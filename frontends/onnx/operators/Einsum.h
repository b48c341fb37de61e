// Einstein summation, as transposes, sums and matrix products.
#pragma once

#include "frontends/onnx/Node.h"

namespace neb::onnx_import {

/// Operands are contracted from left to right.
Result<mlir::Value> einsum(Builder &b, std::string equation, const Values &operands);

} // namespace neb::onnx_import
