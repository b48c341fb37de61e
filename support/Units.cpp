#include "support/Units.h"

#include <fmt/core.h>

#include <charconv>
#include <cmath>
#include <span>

namespace neb {
namespace {

struct Unit {
  std::string_view name;
  double size;
};

constexpr Unit kBitRates[] = {{"bit/s", 1}, {"kbit/s", 1e3}, {"Mbit/s", 1e6}, {"Gbit/s", 1e9}};
constexpr Unit kOtherRates[] = {{"Kbit/s", 1e3}, {"bps", 1},    {"kbps", 1e3}, {"Kbps", 1e3},
                                {"Mbps", 1e6},   {"Gbps", 1e9}, {"B/s", 8},    {"kB/s", 8e3},
                                {"MB/s", 8e6},   {"GB/s", 8e9}};
constexpr Unit kTimes[] = {{"us", 1e-6}, {"ms", 1e-3}, {"s", 1}, {"min", 60}, {"h", 3600}};
constexpr Unit kDecimalSizes[] = {{"B", 1}, {"kB", 1e3}, {"MB", 1e6}, {"GB", 1e9}, {"TB", 1e12}};
constexpr Unit kBinarySizes[] = {
    {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40}};

std::optional<double> parseQuantity(std::string_view text, std::span<const Unit> units,
                                    std::span<const Unit> moreUnits = {}) {
  double number = 0;
  auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || number < 0)
    return std::nullopt;
  std::string_view name(end, text.end());
  if (name.starts_with(' '))
    name.remove_prefix(1);
  for (std::span<const Unit> list : {units, moreUnits})
    for (const Unit &unit : list)
      if (unit.name == name && std::isfinite(number * unit.size))
        return number * unit.size;
  return std::nullopt;
}

/// Three digits in the largest of `units`, which ascend, that leaves a number of at least 1.
std::string formatQuantity(double value, std::span<const Unit> units) {
  Unit chosen = units.front();
  for (const Unit &unit : units)
    if (value >= 0.9995 * unit.size)
      chosen = unit;
  double number = value / chosen.size;
  return number < 999.5 ? fmt::format("{:.3g} {}", number, chosen.name)
                        : fmt::format("{:.0f} {}", number, chosen.name);
}

} // namespace

std::optional<Bandwidth> parseBandwidth(std::string_view text) {
  std::optional<double> rate = parseQuantity(text, kBitRates, kOtherRates);
  if (!rate || *rate < 1)
    return std::nullopt;
  return Bandwidth{*rate};
}

std::optional<Seconds> parseSeconds(std::string_view text) {
  std::optional<double> seconds = parseQuantity(text, kTimes);
  if (!seconds)
    return std::nullopt;
  return Seconds(*seconds);
}

std::optional<int64_t> parseBytes(std::string_view text) {
  std::optional<double> bytes = parseQuantity(text, kDecimalSizes, kBinarySizes);
  if (!bytes || *bytes < 1 || *bytes >= 0x1p62)
    return std::nullopt;
  return std::llround(*bytes);
}

std::string formatBandwidth(Bandwidth bandwidth) {
  return formatQuantity(bandwidth.bitsPerSecond, kBitRates);
}

std::string formatSeconds(Seconds time) {
  return time.count() == 0 ? "0 ms" : formatQuantity(time.count(), kTimes);
}

std::string formatBytes(double bytes) { return formatQuantity(bytes, kDecimalSizes); }

} // namespace neb
