#include "runtime/engine/Attempt.h"

#include "runtime/log/Log.h"
#include "support/TensorNames.h"

#include <cassert>
#include <cstring>

namespace neb {
namespace {

constexpr Seconds kReportInterval{10};
constexpr Seconds kRetryInterval{5};
constexpr double kLargeCodecError = 0.25;

/// A sender that has been away may lack the others' checkpoint, and takes its newest before that.
int64_t chooseCheckpoint(LocalCloud &cloud, Progress start) {
  if (!cloud.mayBeAway(cloud.id()) || cloud.sitesMayLeave())
    return start.step;
  int64_t newest = 0;
  for (Progress held : cloud.run.checkpoints().list())
    if (held.step < start.step || held == start)
      newest = held.step;
  if (newest == 0 && start.step > 0)
    logWarning("this cloud joins at step {} with its initial weights, as {} has no checkpoint; if "
               "it has trained before, start it again with that earlier --out",
               start.step, cloud.run.path().string());
  else if (newest < start.step)
    logWarning("this cloud joins at step {} with its weights of step {}", start.step, newest);
  return newest;
}

Status loadState(LocalCloud &cloud, int64_t checkpoint, int64_t step, const SiteLog &sites) {
  std::filesystem::path initial = cloud.bundleFolder / kBundleWeightsFile;
  NEB_TRY(cloud.variables.reset());
  NEB_TRY(cloud.variables.load(proto::Variable::BUFFER, initial, cloud.fetchedFolder));
  NEB_TRY(checkpoint == 0
              ? cloud.variables.load(proto::Variable::WEIGHT, initial, cloud.fetchedFolder)
              : cloud.run.checkpoints().load(checkpoint, cloud.variables));
  // What the donor has yet to send must not be sent twice.
  if (sites.isBorrowed(cloud.id(), step))
    NEB_TRY(cloud.variables.clearDispensable());
  return cloud.run.rewind(checkpoint, checkpoint == step && cloud.evaluatesAt(step));
}

} // namespace

Attempt::Attempt(LocalCloud &cloud, Host &host, const Start &start)
    : cloud(cloud), host(host), ownCheckpoint(chooseCheckpoint(cloud, start.progress)),
      regrouping(cloud, start), notices(cloud, host.transport, start.away),
      links(cloud, host.transport, notices, start.progress.step),
      rounds(cloud, notices, links, start.progress),
      scheduler(cloud.program, cloud.devices, start.away), delayed(cloud, start.progress.step),
      gate(cloud, notices),
      dispatcher(cloud, host, scheduler,
                 [this](const Result<StageRun *> &run) {
                   check(run.map(std::bind_front(&Attempt::takeResults, this)));
                 }),
      mirroring(cloud, host, notices, start),
      saver(cloud, host.disk, notices, mirroring, ownCheckpoint,
            std::min(start.healthyStep, start.progress.step)),
      judge(cloud, notices) {
  prepareMirrors(start);
  if (cloud.sitesMayLeave())
    jobs.submit(
        host.disk, [this] { return regrouping.promise(); }, std::bind_front(&Attempt::check, this));
  if (!start.lacking.contains(cloud.id()) && !start.donors.contains(cloud.id()))
    restore();
}

void Attempt::enter(Phase next) {
  using enum Phase;
  [[maybe_unused]] constexpr std::pair<Phase, Phase> kTransitions[] = {
      {Fetching, Restoring},   {Restoring, Running}, {Running, Closing},   {Closing, SavingLast},
      {SavingLast, Closing},   {Closing, Paused},    {Closing, Repeating}, {Closing, Finished},
      {Finished, AllFinished}, {Fetching, Damaged},  {Restoring, Damaged}, {Running, Damaged}};
  // Any phase may fail.
  assert(next == Failed || std::ranges::count(kTransitions, std::pair(currentPhase, next)) == 1);
  currentPhase = next;
}

void Attempt::prepareMirrors(const Start &start) {
  for (auto &[owner, store] : cloud.run.stores()) {
    if (owner == cloud.id())
      continue;
    jobs.submit(
        host.disk, [&store, step = step()] { return store.removeAfter(step); },
        std::bind_front(&Attempt::check, this));
    if (start.lacking.contains(owner))
      verifyThen(
          owner, [] { return Status(); }, [this, owner] { mirroring.giveBack(owner, step()); });
  }
}

void Attempt::restore() {
  enter(Phase::Restoring);
  verifyThen(
      cloud.id(),
      [this, step = step()] {
        return loadState(cloud, ownCheckpoint, step, regrouping.log()).map([this] {
          losses.recall(cloud.run);
        });
      },
      [this] {
        enter(Phase::Running);
        cloud.standing = cloud.run.checkpoints().standingAt(ownCheckpoint, cloud.settings.keepBest);
        mirroring.offer(step());
        for (CloudId site : regrouping.borrowers())
          mirroring.lend(site, step());
        regrouping.announce(notices);
        startMeasuring();
      });
}

/// Goes on only if `owner`'s checkpoint of the starting step is sound.
void Attempt::verifyThen(CloudId owner, Executor::Work work, std::function<void()> done) {
  auto isDamaged = std::make_shared<bool>(false);
  auto checked = [&store = cloud.run.checkpointsOf(owner), isDamaged,
                  step = owner == cloud.id() ? ownCheckpoint : step(), work = std::move(work)] {
    Status verdict = step == 0 ? Status() : store.verify(step);
    if (verdict)
      return work();
    logWarning("{}; looking for an older checkpoint", verdict.error().message);
    *isDamaged = true;
    return store.setAside(step, "damaged");
  };
  jobs.submit(host.disk, checked, [this, isDamaged, done = std::move(done)](Status status) {
    check(std::move(status));
    if (currentPhase < Phase::Damaged && *isDamaged)
      enter(Phase::Damaged);
    if (currentPhase < Phase::Damaged)
      done();
  });
}

void Attempt::abandon() {
  dispatcher.abandon();
  notices.close();
}

void Attempt::check(Status status) {
  if (status || currentPhase == Phase::Failed)
    return;
  enter(Phase::Failed);
  trouble = std::move(status.error());
}

void Attempt::receive(CloudId peer, proto::Envelope envelope) {
  Status status;
  if (envelope.has_notice())
    notices.receive(peer, std::move(*envelope.mutable_notice()));
  else if (envelope.has_credit())
    scheduler.receiveCredit(peer, envelope.credit());
  else if (envelope.has_receipt())
    mirroring.receive(peer, envelope.receipt());
  else if (envelope.has_piece())
    status = mirroring.receive(peer, std::move(*envelope.mutable_piece()));
  else if (envelope.tensors().has_delayed_graph())
    status = delayed.deliver(peer, std::move(*envelope.mutable_tensors()));
  else
    status = scheduler.deliver(peer, std::move(*envelope.mutable_tensors()));
  if (!status)
    check(systemFailure("cloud \"{}\" broke the protocol: {}", cloud.nameOf(peer),
                        status.error().message));
}

void Attempt::requestPause() {
  if (pause != Pause::No)
    return;
  pause = Pause::Requested;
  proto::Notice notice;
  notice.set_wants_pause(true);
  notices.post(std::move(notice));
}

bool Attempt::settleWithout(const std::set<CloudId> &gone) {
  if (busy() || isClosing())
    return false;
  if (currentPhase != Phase::Running)
    return true;
  if (std::ranges::none_of(awaited(), [&](CloudId site) { return gone.contains(site); }))
    return false;
  if (hasChangedState || step() <= std::max(saver.newestStep(), settledStep))
    return true;
  settledStep = step();
  saver.save(rounds.progress());
  return false;
}

void Attempt::advance() {
  if (currentPhase >= Phase::Damaged)
    return;
  mirroring.advance();
  if (currentPhase == Phase::Fetching && mirroring.returned()) {
    if (!*mirroring.returned())
      return check(*mirroring.returned());
    restore();
  }
  if (currentPhase <= Phase::Restoring)
    return;
  if (const auto &overflow = saver.overflow())
    return check(diverge(overflow->first, fmt::format("\"{}\" has overflowed", overflow->second)));
  if (currentPhase == Phase::Running && !saver.busy() && !saver.status() &&
      saver.newestStep() < cloud.standing.bestStep && step() < cloud.lastStep())
    return check(systemFailure(
        "step {} is the best so far, and could not be saved: {}; the same command resumes",
        cloud.standing.bestStep, saver.status().error().message));
  check(readNotices());
  if (regrouping.takeAgreement())
    jobs.submit(
        host.disk, [this] { return cloud.run.setSites(regrouping.log()); },
        std::bind_front(&Attempt::check, this));
  if (currentPhase == Phase::Running && !jobs.busy() && !isCopying())
    check(advanceRounds());
  if (isClosing() && !jobs.busy() && !saver.busy())
    advanceClosing();
  if ((currentPhase == Phase::Paused || (pause == Pause::Wanted && awaitsMirror())) &&
      saver.newestCommonStep() == step()) {
    mirroring.hurry(step());
    mirroring.advance();
  }
  if (currentPhase == Phase::Finished && finishedClouds.size() == notices.cloudsPresent() &&
      !busy())
    saveMilestones(/*allFinished=*/true);
}

Status Attempt::readNotices() {
  while (std::optional<proto::Notice> notice = notices.take()) {
    CloudId origin = notice->origin();
    if (notice->has_fatal())
      return systemFailure("{}", notice->fatal());
    if (notice->has_diverged())
      return noteDivergence(notice->diverged());
    if (notice->has_healthy())
      saver.noteHealthy(notice->healthy());
    if (notice->has_round())
      rounds.receive(origin, std::move(*notice->mutable_round()));
    if (notice->has_lengths())
      rounds.receive(origin, notice->lengths());
    if (notice->has_load())
      links.note(notice->load());
    if (notice->promised())
      regrouping.note(origin);
    if (notice->has_ready())
      gate.note(origin, notice->ready());
    if (notice->has_scored())
      judge.note(origin, notice->scored());
    if (notice->has_saved())
      saver.note(origin, notice->saved());
    if (notice->has_mirrored()) {
      mirroring.note(notice->mirrored());
      saver.removeSpare();
    }
    if (notice->finished())
      finishedClouds.insert(origin);
    if (notice->wants_pause() && std::exchange(pause, Pause::Wanted) != Pause::Wanted &&
        origin != cloud.id())
      logInfo("all clouds save and pause, as cloud \"{}\" asks", cloud.nameOf(origin));
  }
  return {};
}

Status Attempt::advanceRounds() {
  while (scheduler.drained() && !dispatcher.busy() && currentPhase == Phase::Running) {
    // A cloud with no update stage gets here without having waited for the checkpoint before.
    if (round && round->kind == proto::Round::TRAIN && saver.isReading())
      break;
    bool isStep = round && round->kind == proto::Round::TRAIN;
    NEB_ASSIGN(bool haveEnded, delayed.reach(step() + isStep));
    if (!haveEnded)
      break;
    if (isStep)
      NEB_TRY(closeStep());
    else if (round && round->kind == proto::Round::SURVEY)
      closeSurveyRound();
    else if (round)
      NEB_TRY(closeEvaluationRound());
    round.reset();
    if (judge.isSitting() && !judge.awaited().empty())
      break;
    if (judge.isSitting())
      NEB_TRY(takeVerdict());
    for (size_t rank = 0; size_t &peak : cloud.peakPoolBytes) {
      peak = std::max(peak, scheduler.poolBytes(rank) + delayed.poolBytes(rank));
      ++rank;
    }
    NEB_ASSIGN(round, rounds.next(pause == Pause::Wanted));
    if (!round)
      break;
    NEB_TRY(openRound());
  }
  if (std::optional<uint64_t> limit = scheduler.grantCredit()) {
    proto::Envelope envelope;
    envelope.set_credit(*limit);
    for (CloudId sender : scheduler.senders())
      notices.send(sender, envelope);
  }
  unready.clear();
  if (currentPhase != Phase::Running)
    return {};
  // A step changes nothing until it is sure to end.
  unready = delayed.poll(gate, step() + (round && round->kind == proto::Round::TRAIN));
  bool mayUpdate = !saver.isReading() && (unready.empty() || hasChangedState);
  std::set<CloudId> missing = gate.poll(scheduler);
  scheduler.holdsBack = !missing.empty();
  unready.merge(missing);
  return dispatcher.fire(mayUpdate, delayed.running());
}

Status Attempt::openRound() {
  if (round->kind == proto::Round::PAUSE || round->kind == proto::Round::FINISH) {
    enter(Phase::Closing);
    // No step will follow the last checkpoint, so the one before it has to speak for it.
    if (round->kind == proto::Round::FINISH && losses.isHealthy())
      saver.reportHealthy();
    return {};
  }
  if (round->kind == proto::Round::TRAIN) {
    assert(!evaluation && "a step follows only a whole evaluation");
    record = {.step = step() + 1, .learningRate = cloud.settings.learningRateAt(step() + 1)};
    return dispatcher.open(record.step, *round, cloud.updatesAt(record.step));
  }
  if (round->kind == proto::Round::SURVEY)
    return dispatcher.open(step(), *round, cloud.talliesOf(round->survey));
  if (!evaluation)
    evaluation.emplace(cloud, notices, step());
  return dispatcher.open(step(), *round, {});
}

/// Comes before the stage's results are sent, so that no cloud can finish a step on them.
Status Attempt::checkIndices(const StageRun &run) {
  for (const OutputTensor &output : run.outputs) {
    int64_t index = 0;
    if (isIndexCheck(output.name))
      std::memcpy(&index, output.bytes.data(), sizeof index);
    if (index == 0)
      continue;
    std::string when =
        fmt::format("{}step {}", evaluation ? "the evaluation after " : "", run.step);
    // The index follows from the data, so the other clouds do not learn it.
    proto::Notice notice;
    notice.set_fatal(fmt::format("{}: cloud \"{}\" met an index that is out of bounds; see its log",
                                 when, cloud.nameOf(cloud.id())));
    notices.post(std::move(notice));
    return badInput("{}: index {} is outside {}, so training stopped; correct the data or the "
                    "model, or lower data.max_length if the index is a position",
                    when, index, output.name.substr(kBadIndexPrefix.size()));
  }
  return {};
}

void Attempt::takeResults(StageRun *run) {
  if (Status valid = checkIndices(*run); !valid)
    return check(std::move(valid));
  const proto::Graph &graph = *run->firing.graph->graph;
  hasChangedState |= graph.kind() == proto::Graph::UPDATE && graph.survey() == proto::NO_SURVEY &&
                     (graph.receives().empty() || run->firing.stage->yields());
  for (auto &[peer, envelope] : run->messages)
    notices.send(peer, std::move(envelope));
  for (const OutputTensor &output : run->outputs) {
    if (isIndexCheck(output.name))
      continue;
    if (evaluation)
      evaluation->add(*run->batch, output);
    else if (output.name == kLossOutput)
      record.loss = output.scalar();
    else if (output.name == kGradientNormOutput)
      record.gradientNorm = output.scalar();
    else
      record.others.emplace(output.name, output.scalar());
  }
}

void Attempt::startMeasuring() {
  measuredSince = host.clock.now();
  trafficBefore = host.transport.traffic();
  links.startStep();
}

Status Attempt::diverge(int64_t step, std::string_view fault) {
  proto::Notice notice;
  notice.set_diverged(fmt::format("step {}: {}, so training stopped; try a lower "
                                  "train.learning_rate, and the run goes back to the last "
                                  "checkpoint with a healthy loss",
                                  step, fault));
  notices.post(notice);
  return noteDivergence(notice.diverged());
}

Status Attempt::refuseStart(std::string_view fault) {
  proto::Notice notice;
  notice.set_fatal(fmt::format("{} before any training; look for values that are not finite in the "
                               "evaluation data and in the model",
                               fault));
  notices.post(notice);
  return badInput("{}", notice.fatal());
}

Status Attempt::noteDivergence(const std::string &message) {
  // Without the note, the next start meets the same fault and tries again.
  jobs.submit(host.disk, [this] { return cloud.run.noteDivergence(); }, [](const Status &) {});
  return systemFailure("{}", message);
}

Status Attempt::closeStep() {
  assert(record.step == step() + 1 && "steps are recorded once and in order");
  if (std::optional fault = losses.findFault(record, record.step == cloud.settings.steps))
    return diverge(record.step, *fault);
  if (losses.isHealthy())
    saver.reportHealthy();

  Seconds start = measuredSince;
  Traffic before = trafficBefore;
  links.endStep(record.step, dispatcher.busiestRank(), round->batches.size());
  startMeasuring();
  record.seconds = (measuredSince - start).count();
  record.sentBytes = trafficBefore.sentBytes - before.sentBytes;
  record.receivedBytes = trafficBefore.receivedBytes - before.receivedBytes;
  cloud.run.record(record);
  warnOfCodecs();
  if (measuredSince >= nextReport) {
    nextReport = measuredSince + kReportInterval;
    logInfo("step {} of {}: {}{}", record.step, cloud.settings.steps,
            record.loss ? fmt::format("loss {:.4f}, ", *record.loss) : "",
            formatSeconds(Seconds(record.seconds)));
  }

  rounds.complete();
  hasChangedState = false;
  if (cloud.savesAt(step()) && !judge.judgesAt(step()))
    saver.save(rounds.progress());
  return {};
}

void Attempt::warnOfCodecs() {
  for (const auto &[name, error] : record.others)
    if (name.starts_with(kCodecErrorPrefix) && error > kLargeCodecError &&
        warnedCodecs.insert(name).second)
      logWarning("step {}: {} is {:.0f}%, which may cost quality; give that link a "
                 "milder codec",
                 record.step, name, 100 * error);
}

Status Attempt::closeEvaluationRound() {
  rounds.complete();
  if (rounds.isEvaluating())
    return {};
  if (std::optional<EvalRecord> result = evaluation->result())
    if (std::optional fault = losses.findFault(*result, step() == cloud.settings.steps))
      return step() > 0 ? diverge(step(), *fault) : refuseStart(*fault);
  evaluation->finish();
  if (judge.judgesAt(step()))
    judge.report(step(), evaluation->result());
  lacksPredictions = step() == cloud.settings.steps && evaluation->hasLostPredictions();
  evaluation.reset();
  startMeasuring();
  return {};
}

void Attempt::closeSurveyRound() {
  rounds.complete();
  if (round->survey != proto::TRAIN_AT_START && round->survey != proto::EVAL_AT_START)
    return;
  startMeasuring();
  if (measuredSince >= nextReport) {
    nextReport = measuredSince + kReportInterval;
    logInfo("running the starting model on all rows, which the loss compares with");
  }
}

Status Attempt::takeVerdict() {
  NEB_ASSIGN(cloud.standing, judge.conclude());
  const Standing &standing = cloud.standing;
  if (step() == cloud.lastStep())
    logInfo("{}the best {} is {:.4f}, at step {}",
            step() < cloud.settings.steps ? "train.patience has run out; " : "", standing.score,
            standing.bestValue, standing.bestStep);
  if (saver.newestStep() == step())
    saver.amend();
  else if (standing.bestStep == step() || cloud.savesAt(step()))
    saver.save(rounds.progress());
  return {};
}

/// The results of the whole run are at stake here, so a full disk is waited out.
void Attempt::advanceClosing() {
  assert(scheduler.drained() && !dispatcher.busy() && "no stage runs after the last round");
  bool isSaved = saver.newestStep() == step();
  if (currentPhase == Phase::SavingLast) {
    enter(Phase::Closing);
    if (!isSaved)
      retryLater(saver.status().error());
  }
  if (isSaved && round->kind == proto::Round::PAUSE)
    return enter(Phase::Paused);
  if (host.clock.now() < nextRetry)
    return;
  if (awaitsMirror()) {
    trouble.reset();
    return;
  }
  if (isSaved && lacksPredictions && !cloud.hasRepeatedEvaluation) {
    trouble.reset();
    cloud.hasRepeatedEvaluation = saver.newestCommonStep() == step();
    if (cloud.hasRepeatedEvaluation)
      enter(Phase::Repeating);
    return;
  }
  if (isSaved)
    return saveMilestones(/*allFinished=*/false);
  enter(Phase::SavingLast);
  saver.save(rounds.progress());
}

bool Attempt::awaitsMirror() const {
  return isClosing() && round->kind == proto::Round::FINISH && saver.newestStep() == step() &&
         !mirroring.hasReached(step());
}

void Attempt::retryLater(const Error &error) {
  trouble = error;
  nextRetry = host.clock.now() + kRetryInterval;
}

void Attempt::saveMilestones(bool allFinished) {
  auto work = [this, allFinished, steps = step()]() -> Status {
    if (!allFinished)
      NEB_TRY(cloud.run.writeSummary(steps, cloud.measureRanks(), cloud.standing));
    Milestones reached = cloud.run.milestones();
    return cloud.run.setMilestones({reached.commonStep, steps, allFinished, reached.healthyStep});
  };
  jobs.submit(host.disk, work, [this, allFinished](const Status &status) {
    if (currentPhase == Phase::Failed)
      return;
    if (allFinished) {
      enter(Phase::AllFinished); // The note only spares a later start some waiting.
    } else if (status) {
      enter(Phase::Finished);
      proto::Notice notice;
      notice.set_finished(true);
      notices.post(std::move(notice));
    } else {
      logWarning("{}; trying again", status.error().message);
      retryLater(status.error());
    }
  });
}

std::set<CloudId> Attempt::awaited() const {
  if (!regrouping.awaited().empty())
    return regrouping.awaited();
  if (currentPhase == Phase::Running && !round)
    return judge.isSitting() ? judge.awaited() : rounds.awaited();
  if (!unready.empty())
    return unready;
  if (currentPhase != Phase::Finished)
    return scheduler.drained() ? delayed.awaited() : scheduler.awaited();
  std::set<CloudId> unfinished;
  for (CloudId other = 0; other < cloud.cloudCount(); ++other)
    if (!finishedClouds.contains(other) && notices.reaches(other))
      unfinished.insert(other);
  return unfinished;
}

} // namespace neb
