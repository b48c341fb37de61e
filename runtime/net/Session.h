// Makes one reliable stream of envelopes out of a series of connections that may break anywhere.
// It does no I/O, so the simulator runs it too.
#pragma once

#include "runtime/format/Wire.pb.h"
#include "support/Error.h"

#include <deque>
#include <memory>
#include <optional>

namespace neb {

/// A serialized message behind its size, ready for the wire.
using Packet = std::shared_ptr<const std::string>;
constexpr size_t kPacketPrefixBytes = sizeof(uint32_t);

Packet toPacket(const google::protobuf::MessageLite &message);

/// Whether a serialized frame holds a piece of a checkpoint, or the receipt for one.
bool carriesMirror(std::string_view frame);

class Session {
public:
  /// Two ends that hold the same id have both kept their state since it was drawn. 0 is no session.
  explicit Session(uint64_t id = 0) : sessionId(id) {}
  uint64_t id() const { return sessionId; }

  /// Numbers the envelope, and keeps it until the other end has acknowledged it.
  Packet send(proto::Envelope envelope);

  /// What a new connection must carry first.
  const std::deque<Packet> &unacknowledged() const { return outbox; }

  /// Gives the frame's envelope, unless it has none or is a repeat.
  Result<std::optional<proto::Envelope>> receive(proto::Frame frame);

  Packet heartbeat(bool goodbye = false);
  /// Whether the other end is keeping so much for us that the next heartbeat should not wait.
  bool owesAcknowledgement() const;

private:
  uint64_t sessionId;
  std::deque<Packet> outbox;
  uint64_t sent = 0;
  uint64_t received = 0;
  size_t bytesSinceHeartbeat = 0;
};

} // namespace neb
