// A matrix product as calls of cuBLAS.
#pragma once

#include "backends/cuda/compiler/StepWriter.h"

namespace neb::cuda {

format::Word encode(const Argument &argument);

/// The calls for `StepWriter::multiply`. Empty if a size is beyond cuBLAS's 32 bits.
std::vector<format::Gemm> planProduct(const View &lhs, const View &rhs, const View &result,
                                      bool accumulate, bool takesTf32);

} // namespace neb::cuda
