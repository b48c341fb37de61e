// The agreement between the two halves of the CPU backend. Program.proto holds the rest of it.
#pragma once

#include "backends/cpu/Program.pb.h"
#include "backends/cpu/Units.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace neb::cpu {

constexpr uint32_t kProgramVersion = 1;
constexpr const char *kProgramFile = "program.pb";
constexpr const char *kLibraryFile = "kernels.so";

/// Every generated kernel has this signature. It computes the first `columns` elements of the rows
/// from `rowBegin` to `rowEnd`. Sizes and strides come at run time, so buckets share kernels.
using KernelFunction = void (*)(std::byte *const *operands, const int64_t *parameters,
                                int64_t rowBegin, int64_t rowEnd, int64_t columns,
                                std::byte *temporaries);

/// A multiple of every target's lanes.
constexpr int64_t kWidestVector = 16;

/// Attention holds the scores of this many queries at a time, in each thread.
constexpr int64_t kQueriesPerTile = 64;
static_assert(kQueriesPerTile % kWidestVector == 0, "causal tiles must end on whole vectors");

/// A thread brings together so many of an expert's rows at a time, and their results.
constexpr int64_t kRoutedRows = 256;

inline int64_t threadBytesOf(const format::Routed &routed) {
  return kRoutedRows * (routed.k() + routed.n()) * static_cast<int64_t>(sizeof(float));
}

/// The rows in the order of their experts, and where each expert's rows end.
inline int64_t orderBytesOf(const format::Routed &routed) {
  return (routed.rows() + routed.experts(0) + 1) * static_cast<int64_t>(sizeof(int64_t));
}

/// The floats that one task's share of one column sum takes.
inline int64_t partialSumSize(const format::Kernel &kernel) {
  return roundUp(kernel.columns(), kWidestVector);
}

inline int64_t taskCount(const format::Kernel &kernel) {
  return divideUp(kernel.rows(), kernel.rows_per_task());
}

/// How many keys on either side of a tile a window lets it see, in whole vectors.
inline int64_t reachOf(const format::Attention &attention) {
  return roundUp(attention.window() - 1, kWidestVector);
}

/// The most keys that a tile sees. They end in the same part of a vector as all keys do.
inline int64_t keysPerTile(const format::Attention &attention) {
  int64_t near = kQueriesPerTile + reachOf(attention) * (attention.skip_later_keys() ? 1 : 2);
  near += attention.keys() % kWidestVector;
  return attention.window() > 0 ? std::min(near, attention.keys()) : attention.keys();
}

/// A thread's memory holds two score tiles of this size, and then the kernel's temporaries.
inline int64_t tileBytes(const format::Attention &attention) {
  return kQueriesPerTile * keysPerTile(attention) * static_cast<int64_t>(sizeof(float));
}

} // namespace neb::cpu
