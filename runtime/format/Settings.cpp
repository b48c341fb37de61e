#include "runtime/format/Settings.h"

#include "support/Names.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <numbers>
#include <optional>
#include <vector>

namespace neb {
namespace {

template <typename T>
std::optional<T> parseNumber(std::string_view text) {
  T value{};
  const char *begin = std::to_address(text.begin()), *end = std::to_address(text.end());
  auto [stop, error] = std::from_chars(begin, end, value);
  if (error != std::errc() || stop != end)
    return std::nullopt;
  return value;
}

struct Setting {
  const char *key;
  const char *expectation;
  bool (*read)(RunSettings &, std::string_view);
  std::string (*write)(const RunSettings &);
};

template <int64_t RunSettings::*Member, int64_t Least>
constexpr Setting count(const char *key) {
  static_assert(Least == 0 || Least == 1);
  return {key,
          Least == 0 ? "a whole number from 0 to 2147483647"
                     : "a whole number from 1 to 2147483647",
          [](RunSettings &settings, std::string_view text) {
            std::optional value = parseNumber<int32_t>(text);
            if (!value || *value < Least)
              return false;
            settings.*Member = *value;
            return true;
          },
          [](const RunSettings &settings) { return std::to_string(settings.*Member); }};
}

template <double RunSettings::*Member>
constexpr Setting magnitude(const char *key) {
  return {key, "a finite number that is not negative",
          [](RunSettings &settings, std::string_view text) {
            std::optional value = parseNumber<double>(text);
            if (!value || !(*value >= 0 && *value <= std::numeric_limits<float>::max()))
              return false;
            settings.*Member = *value;
            return true;
          },
          [](const RunSettings &settings) { return fmt::format("{}", settings.*Member); }};
}

/// In the order of `LrSchedule`.
constexpr std::array<std::string_view, 3> kScheduleNames = {"linear", "constant", "cosine"};

bool readSchedule(RunSettings &settings, std::string_view text) {
  const auto *found = std::ranges::find(kScheduleNames, text);
  if (found == kScheduleNames.end())
    return false;
  settings.lrSchedule = static_cast<LrSchedule>(found - kScheduleNames.begin());
  return true;
}

std::string writeSchedule(const RunSettings &settings) {
  return std::string(kScheduleNames[static_cast<size_t>(settings.lrSchedule)]);
}

bool readPeerTimeout(RunSettings &settings, std::string_view text) {
  std::optional<Seconds> time = parseSeconds(text);
  if (!time || time->count() <= 0)
    return false;
  settings.peerTimeout = *time;
  return true;
}

std::string writePeerTimeout(const RunSettings &settings) {
  return fmt::format("{}s", settings.peerTimeout.count());
}

constexpr std::array kSettings = {
    count<&RunSettings::steps, 1>("steps"),
    magnitude<&RunSettings::learningRate>("learning_rate"),
    Setting{"lr_schedule", R"("linear", "constant" or "cosine")", readSchedule, writeSchedule},
    count<&RunSettings::warmupSteps, 0>("warmup_steps"),
    magnitude<&RunSettings::clipNorm>("clip_norm"),
    count<&RunSettings::checkpointEvery, 0>("checkpoint_every"),
    count<&RunSettings::keepCheckpoints, 0>("keep_checkpoints"),
    count<&RunSettings::evalEvery, 0>("eval_every"),
    Setting{"eval_at_start", "true or false",
            [](RunSettings &settings, std::string_view text) {
              settings.evalAtStart = text == "true";
              return settings.evalAtStart || text == "false";
            },
            [](const RunSettings &settings) { return fmt::format("{}", settings.evalAtStart); }},
    Setting{"keep_best", R"(the name of a score, such as "loss")",
            [](RunSettings &settings, std::string_view text) {
              settings.keepBest = text;
              return std::ranges::all_of(
                  text, [](unsigned char letter) { return std::isalnum(letter) || letter == '_'; });
            },
            [](const RunSettings &settings) { return settings.keepBest; }},
    count<&RunSettings::patience, 0>("patience"),
    count<&RunSettings::mirrorEvery, 0>("mirror_every"),
    Setting{"peer_timeout", R"(a time such as "90s", "10min" or "24h")", readPeerTimeout,
            writePeerTimeout},
};

} // namespace

double RunSettings::learningRateAt(int64_t step) const {
  // The scheduler advances after the optimizer, so step 1 runs at the factor of 0.
  int64_t done = step - 1;
  if (done < warmupSteps)
    return learningRate * (double(done) / double(warmupSteps));
  auto decaySteps = double(std::max<int64_t>(1, steps - warmupSteps));
  switch (lrSchedule) {
  case LrSchedule::Linear:
    return learningRate * (double(steps - done) / decaySteps);
  case LrSchedule::Cosine:
    return learningRate *
           (0.5 * (1 + std::cos(std::numbers::pi * (double(done - warmupSteps) / decaySteps))));
  case LrSchedule::Constant:
    break;
  }
  return learningRate;
}

std::span<const std::string> runSettingKeys() {
  static const std::vector<std::string> keys = [] {
    std::vector<std::string> result;
    result.reserve(kSettings.size());
    for (const Setting &setting : kSettings)
      result.emplace_back(setting.key);
    return result;
  }();
  return keys;
}

Status setRunSetting(RunSettings &settings, std::string_view key, std::string_view text) {
  for (const Setting &setting : kSettings) {
    if (key != setting.key)
      continue;
    if (!setting.read(settings, text))
      return badInput("train.{} must be {}, not \"{}\"", key, setting.expectation, text);
    return {};
  }
  return badInput("train.{} is not a run-time setting{}", key,
                  suggestNearest(key, runSettingKeys()));
}

std::map<std::string, std::string> settingsAsText(const RunSettings &settings) {
  std::map<std::string, std::string> texts;
  for (const Setting &setting : kSettings)
    texts[setting.key] = setting.write(settings);
  return texts;
}

std::string Address::text() const {
  if (host.find(':') != std::string::npos)
    return fmt::format("[{}]:{}", host, port);
  return fmt::format("{}:{}", host, port);
}

Result<Address> parseAddress(std::string_view text) {
  size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed)
    host = host.substr(1, host.size() - 2);
  if (colon == std::string_view::npos || host.empty() ||
      host.find_first_of(bracketed ? "[]/ " : "[]/ :") != std::string_view::npos)
    return badInput("\"{}\" is not an address; write HOST:PORT, with an IPv6 host in brackets",
                    text);
  std::optional port = parseNumber<uint16_t>(text.substr(colon + 1));
  if (!port || *port == 0)
    return badInput("the port of \"{}\" must be a number from 1 to 65535", text);
  return Address{std::string(host), *port};
}

} // namespace neb
