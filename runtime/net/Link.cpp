#include "runtime/net/Link.h"

#include <algorithm>

namespace neb {
namespace {

/// How soon the sender of a mirror hears how that arrives.
constexpr Seconds kReportInterval{0.1};

/// An eighth of the kernel's buffer, and a quarter of SSH's window for a forwarded connection.
constexpr double kBytesInRoundTrip = 512 << 10;
constexpr Seconds kLongRoundTrip{0.01};

/// The longest frame that `peer` has reason to send.
size_t longestFrameFrom(const proto::Bundle &bundle, CloudId peer) {
  size_t most = 0;
  for (const proto::Graph &graph : bundle.graphs()) {
    size_t bytes = 0;
    for (const proto::Transfer &receive : graph.receives())
      if (receive.peer() == peer)
        bytes += toSpec(graph.values(int(receive.value()))).bytes();
    most = std::max(most, bytes);
  }
  return std::min(most, kMaxTransferBytes) + kMaxControlBytes;
}

} // namespace

Link::Link(asio::io_context &context, const proto::Bundle &bundle, CloudId peer)
    : peer(peer), maxFrameBytes(longestFrameFrom(bundle, peer)), idleTimer(context),
      pacer(findLink(bundle, bundle.cloud(), peer)->bits_per_second()),
      published{.bytesPerSecondOut = pacer.bytesPerSecond()} {}

void Link::send(proto::Envelope envelope) {
  Seconds now = steadyNow();
  for (Packet &packet : session.send(std::move(envelope), now,
                                     further.empty() ? Connections::One : Connections::Several)) {
    pacer.book(packet->size(), now);
    if (!connection)
      continue;
    // In turn, unless another has less waiting.
    auto at = [&](size_t index) {
      index %= further.size() + 1;
      return index == 0 ? connection.get() : further[index - 1].get();
    };
    Connection *chosen = at(++turn);
    for (size_t other = 1; other <= further.size(); ++other)
      if (at(turn + other)->backlog() < chosen->backlog())
        chosen = at(turn + other);
    chosen->send(std::move(packet));
  }
}

void Link::sendWhenIdle(proto::Envelope envelope) {
  background.push_back(std::move(envelope));
  if (background.size() == 1)
    useIdleTime();
}

void Link::useIdleTime() {
  for (; connection && !background.empty(); background.pop_front()) {
    if (pacer.idleAt() > steadyNow()) {
      idleTimer.expires_at(steadyTime(pacer.idleAt()));
      return idleTimer.async_wait([this](const std::error_code &cancelled) {
        if (!cancelled)
          useIdleTime();
      });
    }
    send(std::move(background.front()));
  }
}

void Link::sendHeartbeat(bool goodbye) {
  lastHeartbeat = steadyNow();
  proto::Frame frame = session.heartbeat(lastHeartbeat, goodbye);
  if (proto::Reception reception = gauge.takeReception(); reception.bytes() > 0) {
    noteRate(reception);
    *frame.mutable_reception() = std::move(reception);
  }
  connection->send(toPacket(frame));
}

Result<std::vector<proto::Envelope>> Link::receive(std::string_view bytes) {
  proto::Frame frame;
  if (!frame.ParseFromArray(bytes.data(), int(bytes.size())))
    return systemFailure("it sent a malformed frame");
  Seconds now = steadyNow();
  gauge.note(frame, bytes.size(), now);
  std::optional report = frame.has_reception() ? std::optional(frame.reception()) : std::nullopt;
  bool isAlone = further.empty() && furtherDials.empty();
  Result<std::vector<proto::Envelope>> envelopes =
      session.receive(std::move(frame), isAlone ? Connections::One : Connections::Several);
  if (!envelopes) {
    session = Session();
    return envelopes;
  }
  if (report) {
    size_t underWay = 0;
    for (const Packet &packet : session.unacknowledged())
      underWay += packet->size();
    noteRate(*report);
    pacer.hear(*report, underWay, now);
    useIdleTime();
  }
  if (session.owesAcknowledgement() ||
      (gauge.hasMirrorArrived() && now - lastHeartbeat >= kReportInterval))
    sendHeartbeat();
  std::scoped_lock lock(mutex);
  published = {gauge.total(), pacer.bytesPerSecond()};
  return envelopes;
}

bool Link::resume(uint64_t sessionId) {
  bool isNew = sessionId != session.id();
  if (isNew) {
    session = Session(sessionId, maxFrameBytes);
    background.clear();
  }
  gauge.resume(steadyNow());
  // It gives the other end's gauge the journey of a small frame.
  sendHeartbeat();
  for (const Packet &packet : session.unacknowledged())
    connection->send(packet);
  useIdleTime();
  return isNew;
}

void Link::dropConnections() {
  std::vector<ConnectionPtr> all = std::exchange(further, {});
  std::ranges::move(std::exchange(furtherDials, {}), std::back_inserter(all));
  all.insert(all.end(), {std::exchange(dial, nullptr), std::exchange(connection, nullptr)});
  std::erase(all, nullptr);
  for (const ConnectionPtr &other : all) {
    other->onClosed = nullptr;
    other->close("replaced");
  }
  roundTrip.reset();
  hasDialledFurther = false;
}

void Link::noteRate(const proto::Reception &reception) {
  if (auto bytes = double(reception.bytes()); bytes >= kBytesInRoundTrip)
    fastestRate = std::max(fastestRate, bytes / reception.busy_seconds());
}

bool Link::needsFurtherConnections() const {
  return roundTrip >= kLongRoundTrip && fastestRate * roundTrip->count() >= kBytesInRoundTrip;
}

LinkFigures Link::figures() const {
  std::scoped_lock lock(mutex);
  return published;
}

} // namespace neb
