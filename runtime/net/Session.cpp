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
  // Fields are written in the order of their numbers, so the first two tags tell.
  google::protobuf::io::CodedInputStream stream(reinterpret_cast<const uint8_t *>(frame.data()),
                                                int(frame.size()));
  auto nextField = [&] { return int(stream.ReadTag() >> 3); };
  uint64_t skipped = 0;
  return nextField() == proto::Frame::kSequenceFieldNumber && stream.ReadVarint64(&skipped) &&
         nextField() == proto::Frame::kIsMirrorFieldNumber;
}

bool isHeartbeat(std::string_view frame) {
  return frame.empty() || frame[0] >> 3 != proto::Frame::kSequenceFieldNumber;
}

std::vector<Packet> Session::send(proto::Envelope envelope, Seconds now, Connections connections) {
  constexpr size_t kPartBytes = size_t{256} << 10;
  proto::Frame frame;
  frame.set_is_mirror(envelope.has_piece() || envelope.has_receipt());
  frame.set_sent_micros(std::chrono::round<std::chrono::microseconds>(now).count());
  std::vector<Packet> packets;
  auto add = [&] {
    frame.set_sequence(++sent);
    packets.push_back(outbox.emplace_back(toPacket(frame)));
  };
  if (connections == Connections::One || envelope.ByteSizeLong() <= kPartBytes) {
    *frame.mutable_envelope() = std::move(envelope);
    add();
    return packets;
  }
  std::string bytes = envelope.SerializeAsString();
  for (size_t done = 0; done < bytes.size(); done += kPartBytes) {
    frame.set_part(bytes.substr(done, kPartBytes));
    frame.set_ends_parts(done + kPartBytes >= bytes.size());
    add();
  }
  return packets;
}

Result<std::vector<proto::Envelope>> Session::receive(proto::Frame frame, Connections connections) {
  // While one connection stalls, the others bring all that the sender has credit for.
  constexpr size_t kMostEarlyEnvelopes = 32, kBytesForEntry = 256;
  bool mayBeEarly =
      connections == Connections::Several && earlyBytes < kMostEarlyEnvelopes * maxEnvelopeBytes;
  uint64_t sequence = frame.sequence();
  if (frame.acknowledged() > sent || (sequence > received + 1 && !mayBeEarly))
    return systemFailure("it sent a frame out of sequence");
  while (outbox.size() > sent - frame.acknowledged())
    outbox.pop_front();
  if (frame.has_goodbye())
    farewell = frame.goodbye();

  size_t bytes = frame.ByteSizeLong();
  if (sequence > received && !early.contains(sequence)) {
    early[sequence] = std::move(frame);
    earlyBytes += bytes + kBytesForEntry;
    bytesSinceHeartbeat += bytes;
  }
  std::vector<proto::Envelope> envelopes;
  while (auto next = early.extract(received + 1)) {
    ++received;
    earlyBytes -= next.mapped().ByteSizeLong() + kBytesForEntry;
    NEB_TRY(take(std::move(next.mapped()), envelopes));
  }
  return envelopes;
}

Status Session::take(proto::Frame frame, std::vector<proto::Envelope> &envelopes) {
  if (!frame.has_part()) {
    envelopes.push_back(std::move(*frame.mutable_envelope()));
    return {};
  }
  parts += frame.part();
  if (parts.size() > maxEnvelopeBytes)
    return systemFailure("it sent a message of more than {} bytes", maxEnvelopeBytes);
  if (frame.ends_parts() && !envelopes.emplace_back().ParseFromString(std::exchange(parts, {})))
    return systemFailure("it sent a malformed message");
  return {};
}

proto::Frame Session::heartbeat(Seconds now, bool goodbye) {
  bytesSinceHeartbeat = 0;
  proto::Frame frame;
  frame.set_sent_micros(std::chrono::round<std::chrono::microseconds>(now).count());
  frame.set_acknowledged(received);
  if (goodbye)
    frame.set_goodbye(sent);
  return frame;
}

bool Session::owesAcknowledgement() const {
  constexpr size_t kMostUnacknowledgedBytes = size_t{2} << 20;
  return bytesSinceHeartbeat >= kMostUnacknowledgedBytes;
}

} // namespace neb
