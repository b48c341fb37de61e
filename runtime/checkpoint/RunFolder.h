// The folder in which one cloud keeps all that its run writes.
#pragma once

#include "runtime/checkpoint/EventFile.h"
#include "runtime/checkpoint/Shelf.h"
#include "runtime/checkpoint/StepLog.h"
#include "runtime/format/Settings.h"

#include <atomic>
#include <map>
#include <memory>
#include <optional>

namespace neb {

constexpr const char *kCheckpointsFolder = "checkpoints";
constexpr const char *kPredictionsFolder = "predictions";
constexpr const char *kMetricsFile = "metrics.jsonl";
constexpr const char *kEvalFile = "eval.jsonl";

/// A line of metrics.jsonl.
struct StepRecord {
  int64_t step = 0;
  std::optional<double> loss;
  std::optional<double> gradientNorm;
  double learningRate = 0;
  double seconds = 0;
  uint64_t sentBytes = 0;
  uint64_t receivedBytes = 0;
  std::map<std::string, double> others; ///< The update's further outputs.
};

/// A line of eval.jsonl.
struct EvalRecord {
  int64_t step = 0;
  std::optional<double> loss;
  std::optional<double> accuracy;
};

/// For summary.json.
struct RankMemory {
  std::optional<int64_t> peakBytes;
  size_t optimizerStateBytes = 0;
};

/// The most that this process has had resident.
std::optional<int64_t> peakMemoryBytes();

/// What run.json remembers between starts.
struct Milestones {
  int64_t commonStep = 0;   ///< The newest checkpoint that all clouds were known to hold.
  int64_t finishedStep = 0; ///< If not 0, this cloud has all its results for so many steps,
  bool allFinished = false; ///< and so have the others.

  bool operator==(const Milestones &) const = default;
};

/// One thread records steps and evaluations, while one other at most does the rest.
class RunFolder {
public:
  /// Creates or reopens the folder and locks it. Refuses one that holds another run's work.
  static Result<std::unique_ptr<RunFolder>> open(const std::filesystem::path &path,
                                                 const proto::Bundle &bundle);
  RunFolder(const std::filesystem::path &path, const proto::Bundle &bundle);

  const std::filesystem::path &path() const { return folder; }
  CheckpointStore &checkpoints() { return checkpointsOf(bundle.cloud()); }
  /// By cloud: this one's own checkpoints, and its mirrors of others'.
  std::map<uint32_t, CheckpointStore> &stores() { return storeByCloud; }
  CheckpointStore &checkpointsOf(uint32_t cloud) { return storeByCloud.at(cloud); }
  std::filesystem::path predictionsPath(int64_t step) const;

  /// See `proto::Presence::run`. Any thread may ask.
  uint64_t id() const { return runId; }
  /// This cloud's later checkpoints, from before the run last went back.
  std::vector<Progress> shelved() const { return shelf.list(); }
  /// Makes this the folder of run `id`, with the checkpoint `start` if that was shelved. If `start`
  /// is behind a checkpoint that all clouds held, shelves what `rewind` would erase.
  Status join(uint64_t id, Progress start);

  /// Remembers the settings that shape training, and describes those that have changed.
  std::vector<std::string> adopt(const RunSettings &now);

  const Milestones &milestones() const { return reached; }
  Status setMilestones(const Milestones &milestones);

  void record(const StepRecord &step);
  void record(const EvalRecord &evaluation);
  /// A checkpoint counts only once the records before it are on disk.
  Status syncRecords();

  /// Forgets all that came after `step`, and the evaluation at `step` if that is to be repeated.
  Status rewind(int64_t step, bool repeatEvaluation);

  Status writeSummary(int64_t steps, std::span<const RankMemory> ranks);

private:
  Status claim();
  bool holdsWork() const;
  void rewriteEvents();
  Status writeRunFile(const Milestones &milestones) const;
  const std::string &cloudName() const { return bundle.clouds(int(bundle.cloud())).name(); }

  std::filesystem::path folder;
  const proto::Bundle &bundle;
  Descriptor lock;
  std::atomic<uint64_t> runId = 0;
  Milestones reached;
  std::map<std::string, std::string> settings;
  std::map<uint32_t, CheckpointStore> storeByCloud;
  StepLog metrics;
  StepLog evaluations;
  EventFile events;
  Shelf shelf;
};

} // namespace neb
