// All that the engine sees of the world. `neb-run` supplies threads and TCP; the simulator supplies
// virtual time and faults. One thread, the engine's, makes every call named here.
#pragma once

#include "runtime/format/BundleFile.h"
#include "runtime/format/Wire.pb.h"
#include "support/Error.h"
#include "support/Units.h"

#include <functional>

namespace neb {

class Clock {
public:
  virtual ~Clock() = default;
  virtual Seconds now() const = 0;
};

class Executor {
public:
  using Work = std::function<Status()>;
  using Done = std::function<void(Status)>;

  virtual ~Executor() = default;
  /// Runs `work` after all earlier work, on any thread, and later `done` on the engine's thread.
  virtual void submit(Work work, Done done) = 0;
};

/// Totals over all of a cloud's links, framing included.
struct Traffic {
  /// These two leave out the mirrors, which take only idle time and are no part of a step.
  uint64_t sentBytes = 0;
  uint64_t receivedBytes = 0;
  uint64_t usefulBytes = 0; ///< Moved either way, mirrors too, without heartbeats and handshakes.
};

/// What has come over one link for the steps, and how long it took of the link.
struct Arrivals {
  uint64_t bytes = 0;
  Seconds busy{};
};

/// What has been measured of the link to one peer.
struct LinkFigures {
  Arrivals arrivals;
  double bytesPerSecondOut = 0;
};

/// Within a session with a peer, envelopes arrive once and in order, however often the connection
/// breaks. A session ends when either process does, and whatever was under way is lost with it.
class Transport {
public:
  virtual ~Transport() = default;
  virtual void send(CloudId peer, proto::Envelope envelope) = 0;
  /// Sends only while the link has nothing else to carry, so later envelopes may overtake this one.
  virtual void sendWhenIdle(CloudId peer, proto::Envelope envelope) = 0;
  virtual Traffic traffic() const = 0;
  virtual LinkFigures figuresOf(CloudId peer) const = 0;
};

/// What a transport reports.
class PeerEvents {
public:
  virtual ~PeerEvents() = default;
  virtual void onConnected(CloudId peer, bool isNewSession) = 0;
  /// Also reports each attempt to connect that fails.
  virtual void onDisconnected(CloudId peer, std::string reason) = 0;
  /// A cloud of this job has another release, plan or settings.
  virtual void onMismatch(CloudId peer, std::string reason) = 0;
  virtual void onEnvelope(CloudId peer, proto::Envelope envelope) = 0;
};

struct Host {
  Clock &clock;
  Executor &compute;
  Executor &disk;
  Transport &transport;
};

/// Submits work and counts what has not ended. Its owner must outlive that work.
class Jobs {
public:
  void submit(Executor &executor, Executor::Work work, Executor::Done done) {
    ++pending;
    executor.submit(std::move(work), [this, done = std::move(done)](Status status) {
      --pending;
      done(std::move(status));
    });
  }
  bool busy() const { return pending > 0; }

private:
  int pending = 0;
};

} // namespace neb
