// The values that may change without compiling again. The job reader and `neb-run --set` both
// parse and check them here.
#pragma once

#include "support/Error.h"
#include "support/Units.h"

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>

namespace neb {

enum class LrSchedule { Linear, Constant, Cosine };

/// Each member is the job's `[train]` key of that name.
struct RunSettings {
  int64_t steps = 1;
  double learningRate = 1e-3;
  LrSchedule lrSchedule = LrSchedule::Linear;
  int64_t warmupSteps = 0;
  double clipNorm = 1.0;         ///< 0 turns clipping off.
  int64_t checkpointEvery = 100; ///< 0 saves only at the end and on a stop.
  int64_t keepCheckpoints = 2;   ///< 0 keeps all.
  int64_t evalEvery = 0;         ///< 0 evaluates only at the end.
  int64_t mirrorEvery = 100;     ///< 0 mirrors only the last step.
  Seconds peerTimeout{86400};    ///< How long to wait for a missing cloud.

  bool evalAtStart = false;
  std::string keepBest; ///< The name of a score, or empty.
  int64_t patience = 0; ///< 0 never stops early.

  /// The rate of step `step` (from 1), as `transformers`' schedules with warm-up give it.
  double learningRateAt(int64_t step) const;
};

/// The keys under `[train]` that `setRunSetting` takes, such as "learning_rate".
std::span<const std::string> runSettingKeys();

/// Parses and checks one value, written as on a command line: `600`, `5e-5`, `cosine`, `10min`.
/// A message starts with the key (`train.steps must be...`); the caller adds the place.
Status setRunSetting(RunSettings &settings, std::string_view key, std::string_view text);

/// Every setting, in a form that `setRunSetting` reads back exactly.
std::map<std::string, std::string> settingsAsText(const RunSettings &settings);

struct Address {
  std::string host;
  uint16_t port = 0;

  std::string text() const;
  bool operator==(const Address &) const = default;
};

/// Reads `HOST:PORT`, with an IPv6 host in brackets.
Result<Address> parseAddress(std::string_view text);

} // namespace neb
