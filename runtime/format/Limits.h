// Sizes that the runtime checks before it allocates. docs/reference/formats.md lists them.
#pragma once

#include <cstddef>

namespace neb {

constexpr size_t kMaxBundleBytes = size_t{64} << 20;
constexpr size_t kMaxClouds = 256;
constexpr size_t kMaxInFlight = size_t{1} << 16;
constexpr size_t kMaxRank = 16;
constexpr size_t kMaxTensorBytes = size_t{1} << 40;

/// Connections that have yet to prove who they are. One more closes the oldest.
constexpr size_t kMaxHandshakes = 64;
/// The first frame of a connection.
constexpr size_t kMaxHelloBytes = size_t{16} << 10;
/// Any later frame, beyond the tensors that the bundle says its link carries.
constexpr size_t kMaxControlBytes = size_t{64} << 20;
/// All tensors that one run of a stage sends to one cloud.
constexpr size_t kMaxTransferBytes = size_t{1} << 30;

} // namespace neb
