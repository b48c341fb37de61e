// Rewrites of the stages that become graphs.
#pragma once

#include "ir/Ops.h"

namespace neb::npu {

/// Keeps the stage's meaning, in forms that survive fp16 and OpenVINO.
void prepareGraph(StageOp stage);

/// Rounds the operands, and the result of every op, to fp16. What is finite but too large
/// saturates, as it is reported to on an NPU. Inside one op, such as a matrix product, the
/// arithmetic stays that of `f32`.
void emulateFp16(StageOp stage);

} // namespace neb::npu
