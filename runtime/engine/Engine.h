// Runs one cloud's share of a job to its end, through the restarts of any other cloud.
#pragma once

#include "runtime/engine/Attempt.h"
#include "runtime/engine/Rendezvous.h"

namespace neb {

/// Events only record what happened. The host then calls `advance`, so that the choice of the next
/// stage sees all that has arrived. It also calls `advance` a few times a second, for time-outs.
class Engine : public PeerEvents {
public:
  /// `process` tells this process from any other that has run this cloud.
  Engine(LocalCloud &cloud, Host &host, uint64_t process);

  void onConnected(CloudId peer, bool isNewSession) override;
  void onDisconnected(CloudId peer, std::string reason) override;
  void onMismatch(CloudId peer, std::string reason) override;
  void onEnvelope(CloudId peer, proto::Envelope envelope) override;

  /// Saves at the end of the current step, if the other clouds are there to complete it, and stops.
  void requestStop();

  void advance();

  /// Set once the run has ended and no work is under way. A stop is an error whose status is 75.
  std::optional<Status> outcome() const { return state == State::Ended ? result : std::nullopt; }

private:
  /// `enter` lists the transitions.
  enum class State {
    Joining,  ///< The rendezvous is under way.
    Blocked,  ///< It is complete, but another cloud must come back with its checkpoint.
    Training, ///< The attempt is live.
    Draining, ///< A new rendezvous has begun, and the abandoned attempt's work has yet to end.
    Ending,   ///< The result is known, and the abandoned attempt's work has yet to end.
    Ended,
  };

  struct Peer {
    /// A session outlives its connections, so a peer never goes back to `Unmet`.
    enum class Link { Unmet, Connected, Disconnected };

    bool isConnected() const { return link == Link::Connected; }

    Link link = Link::Unmet;
    Seconds lastConnected{};
    std::string trouble = "it has not connected";
    std::string lastRefusal; ///< Each dial meets it again, and the user is told once.
    /// The attempt that its envelopes belong to.
    std::optional<uint64_t> attempt;
    /// What it has said while this cloud saves, if it is back from being away or has given up on a
    /// site.
    std::optional<proto::Membership> heldMembership;
  };

  void enter(State next);
  bool hasResult() const { return state == State::Ending || state == State::Ended; }
  /// Gives up what was decided on the last membership.
  void leaveAttempt();
  void dropDrainedAttempt();

  void receiveMembership(Peer &peer, const proto::Membership &membership);
  void beginNextAttempt();
  void announceMembership();
  void end(Status status);
  /// The neighbours that may be away and have been missing for long enough.
  std::set<CloudId> overdue() const;
  void considerGoingOn();
  /// Whether training goes on without this neighbour.
  bool isLeftOut(CloudId id) const;
  /// Whether this one, which has been left out, can work with all that have not.
  bool canComeBack(CloudId id, const proto::Membership &said) const;
  void considerTakingBack();
  /// Whether the attempt may be left with no loss. Sites that may leave first save all they can.
  bool hasSettled();
  bool hasQuorum() const;
  /// Whether no one waits for this neighbour.
  bool isExcused(CloudId id) const;
  void advanceRendezvous();
  void begin();
  void refuseToStartAfresh(int64_t lostStep);
  void followAttempt();

  bool hasFinished() const;
  bool areAllConnected() const;
  bool areConnected(const std::set<CloudId> &clouds) const;
  Seconds measureIdleness();
  void considerStopping(Seconds idle);
  /// Ends with status 75, and says which work is on one machine only.
  void stop(std::string_view how);
  std::string describeCopies() const;
  void considerGivingUp(Seconds idle);
  void noteWait(Seconds idle);
  std::string describeWait() const;

  LocalCloud &cloud;
  Host &host;
  uint64_t process;
  std::map<CloudId, Peer> peers;
  Rendezvous rendezvous;
  State state = State::Joining;
  std::unique_ptr<Attempt> attempt; ///< While `Training`, `Draining` or `Ending`.
  std::optional<Status> result;     ///< While `Ending` or `Ended`.

  bool hasTrained = false;
  bool stopRequested = false;
  std::optional<int64_t> mirroredStep; ///< In this cloud's mirror, as last known.
  Seconds lastProgress;
  /// How long earlier starts waited, unless the run has moved since. A scheduler that starts a
  /// cloud again and again would otherwise never let it reach `peer_timeout`.
  Seconds earlierWait;
  Seconds notedWait; ///< What the run folder says of it.
  uint64_t usefulBytes = 0;
  bool wasBusy = false;
  Seconds lastWarning{}; ///< How long the current wait had lasted.
};

} // namespace neb
