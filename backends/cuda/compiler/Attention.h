// The two ways to run `attention` and `attention_grad`.
#pragma once

#include "backends/cuda/compiler/StepWriter.h"

namespace neb::cuda {

/// Nebula's own kernels, which take every form.
Status writeOwnAttention(StepWriter &step, mlir::Operation *op, Operands operands,
                         Precision precision);

/// Why cuDNN will not be asked to run `op`, in words for the plan. Empty if it will.
std::string whyNotDnn(mlir::Operation *op, const Arch &arch);
void writeDnnAttention(StepWriter &step, mlir::Operation *op, const Operands &operands);

/// Sums each run of the heads of `parts`, which is dense, into one head of `sums`.
void writeHeadSums(StepWriter &step, const View &parts, const View &sums);
/// The dot product of each row of one with that of the other, as a temporary of [B, H, Q, 1].
View writeRowProducts(StepWriter &step, const View &first, const View &second);

} // namespace neb::cuda
