// One stretch of training: from a checkpoint that all clouds agreed on, to the run's end, a pause,
// or some cloud's restart.
#pragma once

#include "runtime/engine/DelayedUpdates.h"
#include "runtime/engine/Dispatcher.h"
#include "runtime/engine/Divergence.h"
#include "runtime/engine/Evaluation.h"
#include "runtime/engine/Judge.h"
#include "runtime/engine/Regrouping.h"
#include "runtime/engine/RoundPlanner.h"
#include "runtime/engine/Saver.h"

namespace neb {

class Attempt {
public:
  /// In the order in which they can first come. `enter` lists the transitions.
  enum class Phase {
    Fetching, ///< The checkpoint is on its way from this cloud's mirror, or from another site.
    Restoring,
    Running,
    Closing,     ///< The last round has come, and not all results are saved and mirrored.
    SavingLast,  ///< As `Closing`, with a save whose outcome has not been looked at.
    Paused,      ///< Saved.
    Finished,    ///< This cloud's results are on disk.
    AllFinished, ///< And it has noted that the others' are.
    Damaged,     ///< The checkpoint was not usable, and is set aside.
    Repeating,   ///< The last evaluation's predictions were not written, and there is room now.
    Failed,
  };

  Attempt(LocalCloud &cloud, Host &host, const Start &start);

  void receive(CloudId peer, proto::Envelope envelope);
  /// Asks all clouds to save at the end of the current round.
  void requestPause();
  /// Starts whatever can start.
  void advance();
  /// Whether it has gone as far as it can without those sites, and has saved that step if it could.
  bool settleWithout(const std::set<CloudId> &gone);
  /// After this the attempt is only asked questions, and may be destroyed once it is not `busy`.
  void abandon();

  Phase phase() const { return currentPhase; }
  /// Whether this cloud, or another site, still lacks the checkpoint to start from.
  bool isCopying() const {
    return currentPhase == Phase::Fetching || !regrouping.awaited().empty();
  }
  bool isClosing() const {
    return currentPhase == Phase::Closing || currentPhase == Phase::SavingLast;
  }
  /// Whether the round that ends this attempt is known, so that a missing peer may simply be done.
  bool isPauseAnnounced() const { return rounds.isPauseAnnounced(); }
  bool busy() const { return jobs.busy() || dispatcher.busy() || saver.busy() || mirroring.busy(); }
  bool isSavedEverywhere() const {
    return (currentPhase >= Phase::Paused || awaitsMirror()) && saver.newestCommonStep() == step();
  }
  /// Whether the last step is saved, and only its copies are missing.
  bool awaitsMirror() const;
  /// The clouds with which the saved step is still being copied, to or from this one.
  std::set<CloudId> mirrorPartners() const { return mirroring.partners(step()); }
  int64_t mirroredStep() const { return mirroring.ownStep(); }
  int64_t step() const { return rounds.progress().step; }
  /// Why the attempt failed, or what keeps it from closing.
  const std::optional<Error> &error() const { return trouble; }
  std::set<CloudId> awaited() const;

private:
  enum class Pause {
    No,
    Requested, ///< This cloud has posted its wish, and has yet to read it.
    Wanted,    ///< By any cloud.
  };

  void enter(Phase next);
  void prepareMirrors(const Start &start);
  void restore();
  void verifyThen(CloudId owner, Executor::Work work, std::function<void()> done);
  void check(Status status);
  Status readNotices();

  Status advanceRounds();
  Status openRound();
  Status closeStep();
  void warnOfCodecs();
  Status closeEvaluationRound();
  void closeSurveyRound();
  Status takeVerdict();
  void startMeasuring();
  void takeResults(StageRun *run);
  Status checkIndices(const StageRun &run);
  /// Stops all clouds, for what `fault` says of that step.
  Status diverge(int64_t step, std::string_view fault);
  /// Likewise, for a fault that no learning rate can have caused.
  Status refuseStart(std::string_view fault);
  Status noteDivergence(const std::string &message);

  void advanceClosing();
  void retryLater(const Error &error);
  void saveMilestones(bool allFinished);

  LocalCloud &cloud;
  Host &host;
  int64_t ownCheckpoint; ///< The step that this cloud's state comes from.
  Regrouping regrouping;
  Jobs jobs;
  Broadcaster notices;
  LinkWatch links;
  RoundPlanner rounds;
  Scheduler scheduler;
  DelayedUpdates delayed;
  MergeGate gate;
  Dispatcher dispatcher;
  Mirroring mirroring;
  Saver saver;
  Judge judge;

  Phase currentPhase = Phase::Fetching;
  Pause pause = Pause::No;
  std::optional<Error> trouble;
  std::set<CloudId> finishedClouds;

  std::optional<Round> round;
  std::set<CloudId> unready;    ///< The sites that hold up its merges.
  bool hasChangedState = false; ///< So the variables are no longer those of `step()`.
  int64_t settledStep = 0;
  std::optional<Evaluation> evaluation;
  StepRecord record;
  LossWatch losses;
  std::set<std::string> warnedCodecs;
  Seconds measuredSince{};
  Traffic trafficBefore;
  Seconds nextReport{};
  bool lacksPredictions = false; ///< Of the last step.
  Seconds nextRetry{};
};

} // namespace neb
