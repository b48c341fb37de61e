// The names in a run folder, and run.json: whose run it is, and how far it has come.
#pragma once

#include "support/Error.h"

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>

namespace neb {

constexpr const char *kRunFile = "run.json";
constexpr const char *kMetricsFile = "metrics.jsonl";
constexpr const char *kEvalFile = "eval.jsonl";
constexpr const char *kCodecsFile = "codecs.jsonl";
constexpr const char *kSitesFile = "sites.jsonl";
constexpr const char *kTraceFile = "trace.json";
constexpr const char *kTimelineFile = "timeline.json";
constexpr const char *kCheckpointsFolder = "checkpoints";
constexpr const char *kPredictionsFolder = "predictions";
/// This one, and each folder in the next two, is laid out as a run folder.
constexpr const char *kStashFolder = "shelved";
constexpr const char *kMirrorsFolder = "mirrors";
constexpr const char *kEarlierPlansFolder = "earlier-plans";

struct Milestones {
  int64_t commonStep = 0;   ///< The newest checkpoint that all clouds were known to hold.
  int64_t finishedStep = 0; ///< If not 0, this cloud has all its results for so many steps,
  bool allFinished = false; ///< and so have the others.
  /// The newest common checkpoint after which the loss was healthy; see engine/Divergence.h.
  int64_t healthyStep = 0;
  /// Training blew up, and no checkpoint has been saved since. Those after `healthyStep` are
  /// ruined.
  bool hasDiverged = false;

  bool operator==(const Milestones &) const = default;
};

struct RunFile {
  /// Gives nothing if the folder has no run.json that `neb-run` wrote.
  static std::optional<RunFile> read(const std::filesystem::path &folder);
  Status write(const std::filesystem::path &folder) const;

  int64_t version = 0;
  std::string planHash;
  std::string cloud;
  uint64_t id = 0; ///< See `proto::Member::run`.
  /// Those that shape training, as of the last start.
  std::map<std::string, std::string> settings;
  Milestones milestones;
  /// The plan before this one, until the folder holds the state that was carried over from it.
  std::string leavingPlan;
};

} // namespace neb
