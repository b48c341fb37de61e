// Makes one reliable stream of envelopes out of connections that may break anywhere, and that may
// stand side by side. It does no I/O, so the simulator runs it too.
#pragma once

#include "runtime/format/Limits.h"
#include "runtime/format/Wire.pb.h"
#include "support/Error.h"
#include "support/Units.h"

#include <deque>
#include <map>
#include <memory>
#include <vector>

namespace neb {

/// A serialized message behind its size, ready for the wire.
using Packet = std::shared_ptr<const std::string>;
constexpr size_t kPacketPrefixBytes = sizeof(uint32_t);

Packet toPacket(const google::protobuf::MessageLite &message);

/// Whether a serialized frame holds a piece of a checkpoint, or the receipt for one.
bool carriesMirror(std::string_view frame);
/// Its first byte tells.
bool isHeartbeat(std::string_view frame);

/// Over several connections, long envelopes go in parts, and frames overtake each other.
enum class Connections { One, Several };

class Session {
public:
  /// Two ends that hold the same id have both kept their state since it was drawn. 0 is no session.
  explicit Session(uint64_t id = 0, size_t maxEnvelopeBytes = kMaxControlBytes)
      : sessionId(id), maxEnvelopeBytes(maxEnvelopeBytes) {}

  uint64_t id() const { return sessionId; }

  /// Numbers the envelope's frames, and keeps them until the other end has acknowledged them.
  std::vector<Packet> send(proto::Envelope envelope, Seconds now = {},
                           Connections connections = Connections::One);
  /// What a new connection must carry first.
  const std::deque<Packet> &unacknowledged() const { return outbox; }

  /// Gives the envelopes that the frame completes.
  Result<std::vector<proto::Envelope>> receive(proto::Frame frame,
                                               Connections connections = Connections::One);
  /// Whether the other end has said goodbye, and all that it sent before has arrived.
  bool hasPeerLeft() const { return farewell && received >= *farewell; }

  proto::Frame heartbeat(Seconds now = {}, bool goodbye = false);
  /// Whether the other end is keeping so much for us that the next heartbeat should not wait.
  bool owesAcknowledgement() const;

private:
  Status take(proto::Frame frame, std::vector<proto::Envelope> &envelopes);

  uint64_t sessionId;
  size_t maxEnvelopeBytes;
  std::deque<Packet> outbox;
  uint64_t sent = 0;
  uint64_t received = 0;
  std::optional<uint64_t> farewell;
  size_t bytesSinceHeartbeat = 0;
  std::map<uint64_t, proto::Frame> early; ///< By sequence.
  size_t earlyBytes = 0;
  std::string parts; ///< Of the next envelope.
};

} // namespace neb
