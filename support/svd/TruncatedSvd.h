// The best factors of low rank of a matrix.
#pragma once

#include <cstdint>

namespace neb {

struct SvdSizes {
  int64_t rows, columns, rank;
};

/// Fills `left` of `[rows, rank]`, descending `values` of `[rank]` and `right` of
/// `[rank, columns]`, all row-major. Returns false if `input` is not finite.
bool factorMatrix(SvdSizes sizes, const float *input, float *left, float *values, float *right);

} // namespace neb
