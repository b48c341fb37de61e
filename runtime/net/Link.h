// What a cloud knows of its link to one peer. Only the network thread touches it.
#pragma once

#include "runtime/format/BundleFile.h"
#include "runtime/format/Limits.h"
#include "runtime/net/Connection.h"

namespace neb {

using ConnectionPtr = std::shared_ptr<Connection>;

/// The longest frame that `peer` has reason to send.
inline size_t maxFrameBytes(const proto::Bundle &bundle, CloudId peer) {
  size_t most = 0;
  for (const proto::Graph &graph : bundle.graphs()) {
    size_t bytes = 0;
    for (const proto::Transfer &receive : graph.receives())
      if (receive.peer() == peer)
        bytes += toSpec(graph.values(int(receive.value()))).bytes();
    most = std::max(most, bytes);
  }
  return most + kMaxControlBytes;
}

struct Link {
  CloudId peer = 0;
  Shaper shaper;
  size_t maxFrameBytes = 0;
  Session session;
  std::deque<proto::Envelope> background; ///< For idle time, and not yet in the session.
  ConnectionPtr connection;
  Seconds lastHeartbeat{};

  ConnectionPtr dial; ///< Until its handshake is over.
  /// Once the name has been looked up: when the dial is given up.
  std::optional<Seconds> dialDeadline;
  unsigned failedDials = 0;
  Seconds nextDial{};

  void useIdleTime() {
    if (background.empty() || !connection || connection->isSending())
      return;
    connection->send(session.send(std::move(background.front())));
    background.pop_front();
  }

  void sendHeartbeat(bool goodbye = false) {
    lastHeartbeat = steadyNow();
    connection->send(session.heartbeat(goodbye));
  }
};

} // namespace neb
