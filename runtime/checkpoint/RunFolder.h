// The folder in which one cloud keeps all that its run writes.
#pragma once

#include "runtime/checkpoint/CodecLog.h"
#include "runtime/checkpoint/EventFile.h"
#include "runtime/checkpoint/RunFile.h"
#include "runtime/checkpoint/SiteLog.h"
#include "runtime/checkpoint/Stash.h"
#include "runtime/checkpoint/StepLog.h"
#include "runtime/format/Settings.h"
#include "support/FileLock.h"

#include <atomic>
#include <map>
#include <memory>
#include <optional>

namespace neb {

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

  /// The loss, or in a job of several models the sum of those that this cloud knows.
  std::optional<double> totalLoss() const;
};

/// A line of eval.jsonl.
struct EvalRecord {
  int64_t step = 0;
  std::optional<double> loss;
  std::optional<double> accuracy;
  std::map<std::string, double> others;
  double targets = 0; ///< What the scores are means over. It is not recorded.
};

class Device;

/// For summary.json.
struct RankMemory {
  std::optional<int64_t> peakBytes;
  size_t peakTensorBytes = 0; ///< Variables, block pools and the device's scratch memory.
  size_t optimizerStateBytes = 0;
};

/// That of the device's own memory, or else the most that this process has had resident.
std::optional<int64_t> peakMemoryOf(const Device &device);

/// The run that a bundle carries on, under another plan.
struct Lineage {
  uint64_t run = 0;
  int64_t furthestStep = 0; ///< How far it had come when the bundle was compiled.
};

/// One thread records steps and evaluations, while one other at most does the rest.
class RunFolder {
public:
  /// Creates or reopens the folder and locks it. Refuses one that holds another run's work. One
  /// that holds the run of `lineage` under an earlier plan is taken, and then `awaitsStart`.
  static Result<std::unique_ptr<RunFolder>> open(const std::filesystem::path &path,
                                                 const proto::Bundle &bundle, Lineage lineage = {});
  RunFolder(const std::filesystem::path &path, const proto::Bundle &bundle);

  const std::filesystem::path &path() const { return folder; }
  CheckpointStore &checkpoints() { return checkpointsOf(bundle.cloud()); }
  /// By cloud: this one's own checkpoints, and its mirrors of others'.
  std::map<uint32_t, CheckpointStore> &stores() { return storeByCloud; }
  CheckpointStore &checkpointsOf(uint32_t cloud) { return storeByCloud.at(cloud); }
  /// `rewind` leaves it alone, so that steps which are taken again choose as before.
  CodecLog &codecs() { return codecLog; }
  SiteLog sites() const;
  /// This ends the promise.
  Status setSites(const SiteLog &log);
  SitePromise promise() const;
  Status setPromise(SitePromise promise);
  std::filesystem::path predictionsPath(int64_t step) const;

  /// See `proto::Member::run`. Any thread may ask.
  uint64_t id() const { return runId; }
  /// This cloud's later checkpoints, from before the run last went back.
  std::vector<Progress> stashed() const { return stash.list(); }
  /// Hides the checkpoints after `healthyStep`, which a divergence has ruined.
  Status setDivergedAside(int64_t healthyStep);
  /// Makes this the folder of run `id`, with the checkpoint `start` if that was stashed. If `start`
  /// is behind a checkpoint that all clouds held, stashes what `rewind` would erase.
  Status join(uint64_t id, Progress start, int64_t healthyStep);

  /// Whether the folder is between two plans, and lacks the state that its bundle carries.
  bool awaitsStart() const { return !leavingPlan.empty(); }
  /// Makes room for that state, which is of `step`. The checkpoints up to it wait in
  /// `earlier-plans/` until the run has passed them, since the other clouds may never take up the
  /// new plan.
  Status setEarlierPlanAside(int64_t step);
  /// Notes that the carried checkpoint of `step` is now here.
  Status startFrom(int64_t step);

  /// Remembers the settings that shape training, and describes those that have changed.
  std::vector<std::string> adopt(const RunSettings &now);

  const Milestones &milestones() const { return reached; }
  Status setMilestones(const Milestones &milestones);

  Status noteDivergence();

  /// How long earlier starts have waited for other clouds since the run last moved.
  Seconds waited() const;
  /// Any one thread may call this, as it has a file of its own.
  void noteWait(Seconds total) const;

  /// Visits the losses of the recorded steps, until `visit` returns false.
  void forEachLoss(const std::function<bool(double)> &visit) const;
  void record(const StepRecord &step);
  void record(const EvalRecord &evaluation);
  /// A checkpoint counts only once the records before it are on disk.
  Status syncRecords();

  /// Forgets all that came after `step`, and the evaluation at `step` if that is to be repeated.
  Status rewind(int64_t step, bool repeatEvaluation);

  Status writeSummary(int64_t steps, std::span<const RankMemory> ranks,
                      const Standing &standing = {});

private:
  Status claim(Lineage lineage);
  void resume(const RunFile &run);
  Status leavePlan(const RunFile &run, Lineage lineage);
  bool holdsWork() const;
  Status removePassed();
  void rewriteEvents();
  Status writeRunFile(const Milestones &milestones) const;
  const std::string &cloudName() const { return bundle.clouds(int(bundle.cloud())).name(); }

  std::filesystem::path folder;
  const proto::Bundle &bundle;
  std::optional<FileLock> lock;
  std::atomic<uint64_t> runId = 0;
  Milestones reached;
  std::string leavingPlan;
  std::map<std::string, std::string> settings;
  std::map<uint32_t, CheckpointStore> storeByCloud;
  StepLog metrics;
  StepLog evaluations;
  CodecLog codecLog;
  EventFile events;
  Stash stash;
};

} // namespace neb
