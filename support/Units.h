// Quantities with units, as users write and read them.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace neb {

struct Bandwidth {
  double bitsPerSecond = 0;
};

using Seconds = std::chrono::duration<double>;

/// `10Mbit/s`, `10 Mbps` or `1.25MB/s`. Zero is refused.
std::optional<Bandwidth> parseBandwidth(std::string_view text);
/// `50ms`, `0.05s` or `500us`.
std::optional<Seconds> parseSeconds(std::string_view text);
/// `16GiB` or `500MB`. Zero is refused.
std::optional<int64_t> parseBytes(std::string_view text);

std::string formatBandwidth(Bandwidth bandwidth);
std::string formatSeconds(Seconds time);
std::string formatBytes(double bytes);

} // namespace neb
