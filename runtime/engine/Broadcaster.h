// Spreads notices to all clouds over whatever links there are.
#pragma once

#include "runtime/engine/Host.h"
#include "runtime/engine/LocalCloud.h"

#include <deque>
#include <optional>
#include <set>

namespace neb {

/// Every cloud passes a notice on when it first hears it, and links keep order. So each cloud hears
/// each origin's notices in the order in which they were posted.
class Broadcaster {
public:
  Broadcaster(const LocalCloud &cloud, Transport &transport, std::set<CloudId> away)
      : cloud(cloud), transport(transport), away(std::move(away)), heard(cloud.cloudCount()) {}

  /// Whether the cloud has a part in this attempt, and how many have.
  bool reaches(CloudId other) const { return !away.contains(other); }
  size_t cloudsPresent() const { return cloud.cloudCount() - away.size(); }

  /// This cloud hears its own notices too.
  void post(proto::Notice notice) {
    notice.set_origin(cloud.id());
    notice.set_serial(heard[cloud.id()] + 1);
    receive(cloud.id(), std::move(notice));
  }

  void receive(CloudId from, proto::Notice notice) {
    if (notice.origin() >= heard.size() || notice.serial() != heard[notice.origin()] + 1)
      return;
    ++heard[notice.origin()];
    proto::Envelope envelope;
    *envelope.mutable_notice() = notice;
    for (CloudId peer : cloud.peers)
      if (peer != from && peer != notice.origin())
        send(peer, envelope);
    unread.push_back(std::move(notice));
  }

  /// Sends anything to one peer.
  void send(CloudId peer, proto::Envelope envelope) {
    if (!closed && reaches(peer))
      transport.send(peer, std::move(envelope));
  }

  /// Once the next attempt's membership has gone out, whatever follows would be taken for part of
  /// it.
  void close() { closed = true; }

  std::optional<proto::Notice> take() {
    if (unread.empty())
      return std::nullopt;
    proto::Notice notice = std::move(unread.front());
    unread.pop_front();
    return notice;
  }

private:
  const LocalCloud &cloud;
  Transport &transport;
  std::set<CloudId> away;
  std::vector<uint64_t> heard; ///< By origin.
  std::deque<proto::Notice> unread;
  bool closed = false;
};

} // namespace neb
