// What a cloud knows of its link to one peer. Only the network thread touches it.
#pragma once

#include "runtime/format/BundleFile.h"
#include "runtime/format/Limits.h"
#include "runtime/net/ArrivalGauge.h"
#include "runtime/net/Connection.h"
#include "runtime/net/Pacer.h"

#include <mutex>

namespace neb {

using ConnectionPtr = std::shared_ptr<Connection>;

/// One direction of one connection carries at most the kernel's buffer in each round trip, which
/// is 4 MB unless root says otherwise. So a long, fast link gets up to this many more.
constexpr size_t kMostFurtherConnections = 7;

class Link {
public:
  Link(asio::io_context &context, const proto::Bundle &bundle, CloudId peer);

  void send(proto::Envelope envelope);
  void sendWhenIdle(proto::Envelope envelope);
  void sendHeartbeat(bool goodbye = false);
  /// Gives the envelopes that a frame completes. After an error the session is void.
  Result<std::vector<proto::Envelope>> receive(std::string_view bytes);

  /// Takes `connection` up, for the session of this id. Returns whether that is a new one.
  bool resume(uint64_t sessionId);
  /// Closes all connections and dials, and tells nobody.
  void dropConnections();
  /// Whether the round trip and the traffic are such that one connection may be too few.
  bool needsFurtherConnections() const;

  /// Any thread may ask.
  LinkFigures figures() const;

  CloudId peer;
  size_t maxFrameBytes;
  Shaper shaper;
  Session session;
  ConnectionPtr connection;
  Seconds lastHeartbeat{};
  /// Only the end that dialled `connection` knows it, and dials more.
  std::optional<Seconds> roundTrip;
  /// Those that stand beside `connection`, and those on their way to that.
  std::vector<ConnectionPtr> further, furtherDials;
  bool hasDialledFurther = false;

  ConnectionPtr dial; ///< Until its handshake is over.
  /// Once the name has been looked up: when the dial is given up.
  std::optional<Seconds> dialDeadline;
  unsigned failedDials = 0;
  Seconds nextDial{};

private:
  void useIdleTime();
  void noteRate(const proto::Reception &reception);

  std::deque<proto::Envelope> background; ///< For idle time, and not yet in the session.
  asio::steady_timer idleTimer;
  Pacer pacer;
  ArrivalGauge gauge;
  size_t turn = 0;
  double fastestRate = 0; ///< In bytes a second, either way.

  mutable std::mutex mutex;
  LinkFigures published;
};

} // namespace neb
