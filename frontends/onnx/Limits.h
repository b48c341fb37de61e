// Keeps a small file from asking the importer for unbounded work.
#pragma once

#include <cstdint>

namespace neb::onnx_import {

/// The most elements that the importer computes for one tensor, or lists as indices. Fuzzing would
/// spend all its time just below the usual limit.
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
constexpr int64_t kMostComputedElements = int64_t{1} << 10;
#else
constexpr int64_t kMostComputedElements = int64_t{1} << 24;
#endif

} // namespace neb::onnx_import
