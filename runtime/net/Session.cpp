#include "runtime/net/Session.h"

#include <google/protobuf/io/coded_stream.h>

#include <cstring>

namespace neb {

Packet toPacket(const google::protobuf::MessageLite &message) {
  auto size = uint32_t(message.ByteSizeLong());
  auto bytes = std::make_shared<std::string>(kPacketPrefixBytes + size, '\0');
  std::memcpy(bytes->data(), &size, kPacketPrefixBytes);
  message.SerializeWithCachedSizesToArray(
      reinterpret_cast<uint8_t *>(bytes->data() + kPacketPrefixBytes));
  return bytes;
}

bool carriesMirror(std::string_view frame) {
  // Fields are written in the order of their numbers, so the first three tags tell.
  google::protobuf::io::CodedInputStream stream(reinterpret_cast<const uint8_t *>(frame.data()),
                                                int(frame.size()));
  auto nextField = [&] { return int(stream.ReadTag() >> 3); };
  uint64_t skipped = 0;
  if (nextField() != proto::Frame::kSequenceFieldNumber || !stream.ReadVarint64(&skipped) ||
      nextField() != proto::Frame::kEnvelopeFieldNumber || !stream.ReadVarint64(&skipped))
    return false;
  int body = nextField();
  return body == proto::Envelope::kPiece || body == proto::Envelope::kReceipt;
}

Packet Session::send(proto::Envelope envelope) {
  proto::Frame frame;
  frame.set_sequence(++sent);
  *frame.mutable_envelope() = std::move(envelope);
  return outbox.emplace_back(toPacket(frame));
}

Result<std::optional<proto::Envelope>> Session::receive(proto::Frame frame) {
  if (frame.acknowledged() > sent || frame.sequence() > received + 1)
    return systemFailure("it sent a frame out of sequence");
  while (outbox.size() > sent - frame.acknowledged())
    outbox.pop_front();
  if (frame.sequence() <= received)
    return std::nullopt;
  ++received;
  bytesSinceHeartbeat += frame.ByteSizeLong();
  return std::move(*frame.mutable_envelope());
}

Packet Session::heartbeat(bool goodbye) {
  bytesSinceHeartbeat = 0;
  proto::Frame frame;
  frame.set_acknowledged(received);
  frame.set_goodbye(goodbye);
  return toPacket(frame);
}

bool Session::owesAcknowledgement() const {
  constexpr size_t kMostUnacknowledgedBytes = size_t{2} << 20;
  return bytesSinceHeartbeat >= kMostUnacknowledgedBytes;
}

} // namespace neb
