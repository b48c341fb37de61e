#include "runtime/engine/Engine.h"

#include "runtime/log/Log.h"

#include <fmt/format.h>

#include <algorithm>
#include <cassert>

namespace neb {
namespace {

using Phase = Attempt::Phase;

/// A broken connection is usually mended within this time, and so is not worth a word.
constexpr Seconds kBriefOutage{2};
/// How long a cloud that wants to leave waits for others that may never answer.
constexpr Seconds kFarewell{30};
/// A connected peer may be in a long stage, so its silence is borne for at least this long.
constexpr Seconds kLongStage{600};
/// How long a cloud looks for others that have lost their results, if all had finished. It spans
/// a few dials.
constexpr Seconds kLastLook{5};
/// A cloud that is killed forgets at most this much of its wait.
constexpr Seconds kWaitNoteInterval{10};

proto::Member describeMember(const LocalCloud &cloud, uint64_t process) {
  RunFolder &run = cloud.run;
  proto::Member member;
  if (cloud.sitesMayLeave()) {
    member.set_sites(run.sites().text());
    member.set_term(run.sites().term());
    member.set_promised_term(run.promise().term);
    member.set_is_copying(run.promise().copies);
    member.set_is_new(run.id() == 0 || run.promise().isNew);
  } else {
    member.set_may_be_away(cloud.mayBeAway(cloud.id()));
  }
  member.set_process(process);
  member.set_common_step(run.milestones().commonStep);
  member.set_run(run.id());
  member.set_has_finished(cloud.hasFinished());
  member.set_has_mirror(cloud.mirrorOf(cloud.id()).has_value());
  member.set_healthy_step(run.milestones().healthyStep);
  member.set_codecs(run.codecs().text());
  member.set_has_diverged(run.milestones().hasDiverged);
  auto add = [&](CloudId owner, const std::vector<Progress> &checkpoints) {
    for (Progress held : checkpoints) {
      proto::Checkpoint &entry = *member.add_checkpoints();
      entry.set_cloud(owner);
      entry.set_step(held.step);
      entry.set_history(held.history);
    }
  };
  for (const auto &[owner, store] : run.stores())
    add(owner, store.list());
  add(cloud.id(), run.stashed());
  return member;
}

} // namespace

Engine::Engine(LocalCloud &cloud, Host &host, uint64_t process)
    : cloud(cloud), host(host), process(process), rendezvous(cloud.cloudCount(), cloud.id()),
      lastProgress(host.clock.now()), earlierWait(cloud.run.waited()), notedWait(earlierWait) {
  for (CloudId peer : cloud.peers)
    peers.emplace(peer, Peer{.lastConnected = host.clock.now()});
}

void Engine::enter(State next) {
  using enum State;
  [[maybe_unused]] constexpr std::pair<State, State> kTransitions[] = {
      {Joining, Training}, {Joining, Blocked},   {Joining, Ended},   {Blocked, Joining},
      {Blocked, Ended},    {Training, Draining}, {Training, Ending}, {Draining, Joining},
      {Draining, Ending},  {Ending, Ended}};
  assert(std::ranges::count(kTransitions, std::pair(state, next)) == 1);
  if (state == Training)
    attempt->abandon();
  state = next;
  assert((attempt != nullptr) == (state == Training || state == Draining || state == Ending));
  assert(result.has_value() == hasResult());
}

void Engine::leaveAttempt() {
  if (state == State::Training)
    enter(State::Draining);
  else if (state == State::Blocked)
    enter(State::Joining);
}

void Engine::dropDrainedAttempt() {
  if ((state != State::Draining && state != State::Ending) || attempt->busy())
    return;
  attempt.reset();
  enter(state == State::Draining ? State::Joining : State::Ended);
}

void Engine::onConnected(CloudId id, bool isNewSession) {
  Peer &peer = peers.at(id);
  bool wasMet = std::exchange(peer.link, Peer::Link::Connected) != Peer::Link::Unmet;
  if (isLeftOut(id)) {
    // A rendezvous at once would cost the others their steps since the last checkpoint.
    logInfo("cloud \"{}\" is back, and joins once the others have saved", cloud.nameOf(id));
    if (isNewSession || !peer.heldMembership)
      peer.heldMembership.emplace();
    return;
  }
  if (!isNewSession)
    return logInfo("connected to cloud \"{}\" again", cloud.nameOf(id));
  peer.attempt.reset();
  peer.heldMembership.reset();
  if (wasMet) {
    logInfo("cloud \"{}\" has restarted", cloud.nameOf(id));
    return beginNextAttempt();
  }
  logInfo("connected to cloud \"{}\"", cloud.nameOf(id));
  announceMembership();
}

void Engine::onDisconnected(CloudId id, std::string reason) {
  Peer &peer = peers.at(id);
  if (peer.isConnected()) {
    peer.link = Peer::Link::Disconnected;
    peer.lastConnected = host.clock.now();
  }
  peer.trouble = std::move(reason);
}

void Engine::onMismatch(CloudId id, std::string reason) {
  // Of two that disagree, the one that has been training is taken to be right.
  if (!hasTrained)
    return end(badInput("cloud \"{}\" cannot work with this one: {}", cloud.nameOf(id), reason));
  peers.at(id).trouble = reason;
  if (std::exchange(peers.at(id).lastRefusal, reason) != reason)
    logWarning("refused cloud \"{}\": {}", cloud.nameOf(id), reason);
}

void Engine::onEnvelope(CloudId id, proto::Envelope envelope) {
  Peer &peer = peers.at(id);
  if (isLeftOut(id)) {
    if (envelope.has_membership())
      peer.heldMembership = envelope.membership();
  } else if (envelope.has_membership()) {
    peer.attempt = envelope.membership().attempt();
    if (cloud.sitesMayLeave() && state == State::Training &&
        peer.attempt > rendezvous.membership().attempt())
      peer.heldMembership = envelope.membership();
    else
      receiveMembership(peer, envelope.membership());
  } else if (state == State::Training && peer.attempt == rendezvous.membership().attempt()) {
    attempt->receive(id, std::move(envelope));
  }
}

void Engine::receiveMembership(Peer &peer, const proto::Membership &membership) {
  peer.attempt = membership.attempt();
  peer.heldMembership.reset();
  uint64_t before = rendezvous.membership().attempt();
  if (!rendezvous.merge(membership))
    return;
  if (rendezvous.membership().attempt() != before)
    leaveAttempt();
  announceMembership();
  // The peer's next envelope may already need the attempt.
  advanceRendezvous();
}

void Engine::requestStop() {
  if (!std::exchange(stopRequested, true))
    logInfo("stopping after this step; Ctrl-C again stops at once, without saving");
}

void Engine::beginNextAttempt() {
  rendezvous.beginNextAttempt();
  leaveAttempt();
  announceMembership();
}

void Engine::announceMembership() {
  proto::Envelope envelope;
  *envelope.mutable_membership() = rendezvous.membership();
  for (const auto &[id, peer] : peers)
    if (peer.link != Peer::Link::Unmet)
      host.transport.send(id, envelope);
}

void Engine::end(Status status) {
  if (hasResult())
    return;
  result = std::move(status);
  enter(attempt ? State::Ending : State::Ended);
}

void Engine::advance() {
  if (state == State::Training)
    followAttempt();
  considerGoingOn();
  considerTakingBack();
  dropDrainedAttempt();
  advanceRendezvous();
  Seconds idle = measureIdleness();
  if (!hasResult() && !(attempt && attempt->busy())) {
    if (stopRequested)
      considerStopping(idle);
    considerGivingUp(idle);
  }
  noteWait(idle);
  dropDrainedAttempt();
}

std::set<CloudId> Engine::overdue() const {
  std::set<CloudId> missing;
  for (const auto &[id, peer] : peers)
    if (Seconds patience(cloud.bundle.clouds(int(id)).away_after_seconds());
        patience > Seconds() && !peer.isConnected() &&
        host.clock.now() - peer.lastConnected >= patience)
      missing.insert(id);
  // Without any data there would be nothing to go on with.
  for (size_t data = 0; data < dataSetCount(cloud.bundle); ++data)
    if (!missing.contains(dataSet(cloud.bundle, data).owner()))
      return missing;
  return {};
}

void Engine::considerGoingOn() {
  if (hasResult() || stopRequested || !rendezvous.hasJoined())
    return;
  std::set<CloudId> missing = overdue();
  bool isNews = !std::ranges::all_of(missing, std::bind_front(&Rendezvous::isAway, &rendezvous));
  if (!cloud.sitesMayLeave())
    isNews &= !attempt || (!attempt->isClosing() && attempt->phase() != Phase::Finished);
  else if (state == State::Training)
    isNews = isNews && cloud.mayGoOnWithout(missing) && hasSettled();
  else
    isNews = missing != rendezvous.missed();
  if (isNews)
    beginNextAttempt();
}

bool Engine::hasSettled() {
  if (state != State::Training || !cloud.sitesMayLeave())
    return true;
  std::set<CloudId> gone = overdue();
  for (const auto &[id, peer] : peers)
    if (peer.heldMembership)
      gone.insert(id);
  return attempt->settleWithout(gone) ||
         (!attempt->busy() && !wasBusy && host.clock.now() - lastProgress >= kFarewell);
}

bool Engine::hasQuorum() const {
  return cloud.mayGoOnWithout(rendezvous.missed(), rendezvous.blank());
}

bool Engine::isExcused(CloudId id) const { return rendezvous.isAway(id) && hasQuorum(); }

bool Engine::canComeBack(CloudId id, const proto::Membership &said) const {
  return !cloud.sitesMayLeave() ||
         (peers.at(id).isConnected() && said.clouds().contains(id) &&
          std::ranges::includes(rendezvous.missed(), missedBy(said.clouds().at(id))));
}

bool Engine::isLeftOut(CloudId id) const {
  return state == State::Training && rendezvous.isAway(id);
}

void Engine::considerTakingBack() {
  for (auto &[id, peer] : peers) {
    if (!peer.heldMembership || hasResult())
      continue;
    if (isLeftOut(id) ? stopRequested || !canComeBack(id, *peer.heldMembership) : !hasSettled())
      continue;
    if (isLeftOut(id)) {
      attempt->requestPause();
      if (!attempt->isSavedEverywhere() &&
          (attempt->busy() || host.clock.now() - lastProgress < kFarewell))
        continue;
      beginNextAttempt();
    }
    receiveMembership(peer, proto::Membership(*peer.heldMembership));
  }
}

void Engine::advanceRendezvous() {
  if (state != State::Joining)
    return;
  // A cloud joins once all its links stand. A complete membership then shows that every link does.
  std::set<CloudId> away = overdue();
  auto isSettled = [&](const auto &entry) {
    const auto &[id, peer] = entry;
    return away.contains(id) ||
           (cloud.sitesMayLeave() ? peer.isConnected() : peer.link != Peer::Link::Unmet);
  };
  if (!rendezvous.hasJoined() && std::ranges::all_of(peers, isSettled)) {
    proto::Member member = describeMember(cloud, process);
    for (CloudId missing : away)
      cloud.sitesMayLeave() ? member.add_missed(missing) : rendezvous.markAway(missing);
    rendezvous.join(std::move(member));
    announceMembership();
  }
  if (rendezvous.absent().empty() && hasQuorum())
    begin();
}

void Engine::begin() {
  Start start = rendezvous.decide();
  int64_t step = start.progress.step;
  if (start.isFinished && step == cloud.lastStep()) {
    logInfo("the run has already finished its {} steps", step);
    return end({});
  }
  if (start.lostStep)
    return refuseToStartAfresh(*start.lostStep);
  if (step > cloud.settings.steps)
    return end(badInput("{}: the run has reached step {}, which is past train.steps = {}; raise "
                        "that, or choose another --out",
                        cloud.run.path().string(), step, cloud.settings.steps));
  Status joined =
      start.hasDiverged ? cloud.run.setDivergedAside(std::max(start.healthyStep, step)) : Status();
  if (joined)
    joined = cloud.run.join(start.run, start.progress, start.healthyStep);
  if (!joined)
    return end(joined);
  for (CloudId other = 0; step > 0 && other < cloud.cloudCount(); ++other)
    if (!start.away.contains(other))
      cloud.run.codecs().restore(rendezvous.membership().clouds().at(other).codecs());
  if (start.hasDiverged)
    logInfo("training blew up, so the run goes back to step {}", step);
  if (start.furthestStep > step)
    logWarning("the run goes back from step {} to {}; if a cloud was given the wrong --out, start "
               "it again with the right one, and no step is lost",
               start.furthestStep, step);
  if (step > 0)
    logInfo("resuming from the checkpoint of step {}", step);
  for (const std::string &change : cloud.run.adopt(cloud.settings))
    logInfo("{}", change);
  for (CloudId lacking : start.lacking)
    logWarning("cloud \"{}\" lacks that checkpoint, and gets it from its mirror",
               cloud.nameOf(lacking));
  for (CloudId away : start.away)
    logWarning("cloud \"{}\" is away, so training goes on without its data", cloud.nameOf(away));
  for (auto [site, donor] : start.donors)
    logInfo("cloud \"{}\" joins with the checkpoint of cloud \"{}\"", cloud.nameOf(site),
            cloud.nameOf(donor));
  hasTrained = true;
  cloud.away = start.away;
  attempt = std::make_unique<Attempt>(cloud, host, start);
  enter(State::Training);
}

/// That would erase the others' checkpoints, perhaps for a mistyped path.
void Engine::refuseToStartAfresh(int64_t lostStep) {
  bool holdsIt = std::ranges::count(cloud.run.checkpoints().list(), lostStep, &Progress::step) > 0;
  if (holdsIt && hasTrained) {
    logWarning("another cloud lacks the checkpoint of step {}; waiting for it", lostStep);
    return enter(State::Blocked);
  }
  end(badInput("{}: the run had reached step {}, but {}; give each cloud its own earlier --out, or "
               "all clouds new ones to start afresh",
               cloud.run.path().string(), lostStep,
               holdsIt ? "another cloud's run folder lacks that checkpoint or is another run's"
                       : "this folder lacks that checkpoint"));
}

void Engine::followAttempt() {
  if (stopRequested)
    attempt->requestPause();
  attempt->advance();
  mirroredStep = attempt->mirroredStep();
  if (attempt->phase() == Phase::Failed) {
    end(tl::unexpected(*attempt->error()));
  } else if (attempt->phase() == Phase::Damaged || attempt->phase() == Phase::Repeating) {
    beginNextAttempt();
  } else if (attempt->phase() == Phase::AllFinished) {
    logInfo("finished {} steps; the results are in {}", attempt->step(), cloud.run.path().string());
    end({});
  }
}

bool Engine::hasFinished() const {
  if (attempt)
    return attempt->phase() == Phase::Finished;
  return cloud.hasFinished();
}

bool Engine::areAllConnected() const {
  return std::ranges::all_of(peers, [this](const auto &peer) {
    return peer.second.isConnected() || isExcused(peer.first);
  });
}

bool Engine::areConnected(const std::set<CloudId> &clouds) const {
  return std::ranges::all_of(clouds, [this](CloudId id) { return peers.at(id).isConnected(); });
}

Seconds Engine::measureIdleness() {
  // A message that crawls over a slow link is progress. A save that keeps failing is not, and nor
  // is a rendezvous, which a cloud that keeps restarting would bring about for ever.
  uint64_t bytes = host.transport.traffic().usefulBytes;
  bool isStuck = attempt && attempt->isClosing() && attempt->error();
  // Work that has ended since the last call went on until about now.
  bool isWorking = std::exchange(wasBusy, attempt && attempt->busy()) || wasBusy;
  bool hasMoved = std::exchange(usefulBytes, bytes) != bytes && attempt;
  if ((hasMoved || isWorking) && !isStuck) {
    lastProgress = host.clock.now();
    earlierWait = {};
  }
  Seconds idle = host.clock.now() - lastProgress;
  if (idle < lastWarning)
    lastWarning = {};
  return idle;
}

void Engine::considerStopping(Seconds idle) {
  if (hasFinished()) {
    // It lingers a moment, as word of the others' finishing may have to pass through it.
    if (!attempt || idle >= kBriefOutage)
      end({});
    return;
  }
  if (!attempt)
    return stop("stopped while waiting for the other clouds");
  if (attempt->isCopying())
    return stop("stopped while a checkpoint was being copied");
  if (attempt->phase() == Phase::Paused || attempt->awaitsMirror()) {
    // The others may still need what is queued for them, and run.json must note the common step.
    std::string saved = fmt::format("stopped and saved at step {}", attempt->step());
    if (!attempt->isSavedEverywhere()) {
      if (idle >= (areAllConnected() ? kFarewell : kBriefOutage))
        stop(saved + ", but without word that the other clouds have");
      return;
    }
    // A stop often comes before the machine is given up, so the mirrors must be whole.
    std::set<CloudId> partners = attempt->mirrorPartners();
    if (partners.empty() || idle >= (areConnected(partners) ? kLongStage : kBriefOutage))
      stop(saved);
    return;
  }
  if (attempt->error())
    return end(systemFailure("stopped, but could not save: {}", attempt->error()->message));
  Seconds patience = attempt->isPauseAnnounced() ? kFarewell : kBriefOutage;
  if (idle >= (areAllConnected() ? kLongStage : patience))
    stop("stopped at the last checkpoint, as another cloud is missing");
}

void Engine::stop(std::string_view how) {
  end(tl::unexpected(Error{ExitStatus::StoppedAndSaved,
                           fmt::format("{}; the same command resumes{}", how, describeCopies())}));
}

std::string Engine::describeCopies() const {
  auto newestOf = [](const CheckpointStore &store) {
    std::vector<Progress> held = store.list();
    return held.empty() ? 0 : held.back().step;
  };
  auto holding = [](int64_t step) {
    return step > 0 ? fmt::format("has only step {}", step) : "is empty";
  };
  int64_t newest = newestOf(cloud.run.checkpoints());
  if (newest == 0 || peers.empty())
    return "";

  std::string text, folder = cloud.run.path().string();
  std::optional<CloudId> keeper = cloud.mirrorOf(cloud.id());
  if (!keeper)
    text = fmt::format(". Keep {}: no other cloud has this one's checkpoints", folder);
  else if (mirroredStep >= newest)
    text = fmt::format(". Cloud \"{}\" has a copy of this one's step {}", cloud.nameOf(*keeper),
                       newest);
  else
    text = fmt::format(". Keep {}: step {} {} only there, as the mirror in cloud \"{}\" {}", folder,
                       newest, mirroredStep ? "is" : "may be", cloud.nameOf(*keeper),
                       mirroredStep ? holding(*mirroredStep) : "could not be reached");
  for (const auto &[owner, store] : cloud.run.stores())
    if (int64_t step = newestOf(store); step < newest)
      text += fmt::format(". Keep the run folder of cloud \"{}\" too: its mirror here {}",
                          cloud.nameOf(owner), holding(step));
  return text;
}

void Engine::noteWait(Seconds idle) {
  bool isStopped = result && !*result && result->error().status == ExitStatus::StoppedAndSaved;
  // Any other end is seen by a person, whose next start deserves the whole time again.
  Seconds total = result && !isStopped ? Seconds() : earlierWait + idle;
  bool isLacking = !attempt || !areAllConnected();
  bool isDue = isStopped ? total > notedWait && !(attempt && attempt->isSavedEverywhere())
                         : total >= notedWait + kWaitNoteInterval && isLacking;
  if (isDue || total < notedWait)
    cloud.run.noteWait(notedWait = isDue ? total : Seconds());
}

void Engine::considerGivingUp(Seconds idle) {
  Seconds limit = cloud.settings.peerTimeout;
  if (hasFinished()) {
    // The others may have finished too, and left without our hearing of it. That is likely if this
    // process started with nothing left to do.
    bool isKnown = !attempt && cloud.run.milestones().allFinished;
    bool isAlone =
        std::ranges::none_of(peers, [](auto &peer) { return peer.second.isConnected(); });
    Seconds patience = hasTrained ? kLongStage : isKnown && isAlone ? kLastLook : kFarewell;
    if (idle >= (cloud.reopens ? limit : std::min(limit, patience))) {
      if (isKnown)
        logInfo("the run has already finished its {} steps", cloud.lastStep());
      else
        logWarning("this cloud has finished; it leaves without word from {}", describeWait());
      return end({});
    }
    if (isKnown && !cloud.reopens)
      return;
  }
  // However long the earlier starts waited, this one has time to connect.
  Seconds waited = idle >= std::min(limit / 4, kFarewell) ? earlierWait + idle : idle;
  if (!hasFinished() && waited >= (areAllConnected() ? std::max(limit, kLongStage) : limit))
    return end(systemFailure("gave up after {} of waiting for {}{}; the same command resumes, and "
                             "train.peer_timeout sets this limit",
                             formatSeconds(waited), describeWait(),
                             earlierWait > Seconds() ? ", earlier starts included" : ""));
  if (idle >= std::max(areAllConnected() ? 2 * kFarewell : kBriefOutage, 4 * lastWarning)) {
    lastWarning = idle;
    // Clouds start in any order, so a wait at the start is no cause for alarm.
    logLine(hasTrained ? "warning: " : "", "waiting for " + describeWait());
  }
}

std::string Engine::describeWait() const {
  if (attempt && attempt->isClosing() && attempt->error())
    return fmt::format("the disk ({})", attempt->error()->message);
  std::vector<std::string> parts;
  for (const auto &[id, peer] : peers)
    if (!peer.isConnected() && !isExcused(id))
      parts.push_back(fmt::format("cloud \"{}\" ({})", cloud.nameOf(id), peer.trouble));
  if (parts.empty()) {
    for (CloudId id : attempt ? attempt->awaited() : rendezvous.absent())
      parts.push_back(fmt::format("cloud \"{}\"", cloud.nameOf(id)));
  }
  return parts.empty() ? "another cloud to start again" : fmt::to_string(fmt::join(parts, " and "));
}

} // namespace neb
