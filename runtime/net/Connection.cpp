#include "runtime/net/Connection.h"

#include "runtime/format/Settings.h"

#include <asio/read.hpp>
#include <asio/ssl/error.hpp>
#include <asio/write.hpp>

namespace neb {
namespace {

std::string describe(const std::error_code &error) {
  if (error == asio::error::eof || error == asio::ssl::error::stream_truncated)
    return "the connection was closed";
  return error.message();
}

std::string nameOf(const asio::ip::tcp::endpoint &endpoint) {
  return Address{endpoint.address().to_string(), endpoint.port()}.text();
}

} // namespace

Connection::Connection(asio::ip::tcp::socket socket, asio::ssl::context &tls)
    : stream(std::move(socket), tls), timer(stream.get_executor()) {
  std::error_code notConnected;
  remoteName = nameOf(stream.next_layer().remote_endpoint(notConnected));
}

template <typename Action>
auto Connection::guarded(Action action) {
  return [self = shared_from_this(), action = std::move(action)](const std::error_code &error,
                                                                 auto...) mutable {
    if (error)
      self->close(describe(error));
    if (self->open)
      action();
  };
}

void Connection::connect(const asio::ip::tcp::endpoint &endpoint,
                         std::function<void()> onConnected) {
  dialled = endpoint;
  remoteName = nameOf(endpoint);
  stream.next_layer().async_connect(endpoint, guarded(std::move(onConnected)));
}

void Connection::secure(asio::ssl::stream_base::handshake_type role,
                        std::function<void()> onSecured) {
  // The buffers' sizes stay unset, so that the kernel tunes them to a long, fast link.
  std::error_code error;
  std::ignore = stream.next_layer().set_option(asio::ip::tcp::no_delay(true), error);
  stream.async_handshake(role, guarded(std::move(onSecured)));
}

void Connection::carryLink(Shaper linkShaper, TrafficMeter &linkMeter) {
  shaper = linkShaper;
  meter = &linkMeter;
}

void Connection::countUseful(std::string_view frame, size_t movedBytes) {
  if (meter && !isHeartbeat(frame))
    meter->usefulBytes += movedBytes;
}

void Connection::countWire(bool isSent, bool isMirror) {
  if (!meter)
    return;
  // What passes OpenSSL's own end is the ciphertext, with the records' framing.
  uint64_t total = isSent ? BIO_number_written(SSL_get_wbio(stream.native_handle()))
                          : BIO_number_read(SSL_get_rbio(stream.native_handle()));
  uint64_t bytes = total - std::exchange(isSent ? countedSent : countedReceived, total);
  if (!isMirror)
    (isSent ? meter->sentBytes : meter->receivedBytes) += bytes;
}

void Connection::receive(size_t maxBytes, std::function<void(std::string_view)> onMessage) {
  auto onSize = [this, maxBytes, onMessage = std::move(onMessage)]() mutable {
    if (incomingSize > maxBytes)
      return close(
          fmt::format("it sent a frame of {} bytes, and the limit is {}", incomingSize, maxBytes));
    incoming.resize(incomingSize);
    incomingDone = 0;
    incomingSince = steadyNow();
    receiveBody(std::move(onMessage));
  };
  asio::async_read(stream, asio::buffer(&incomingSize, kPacketPrefixBytes),
                   guarded(std::move(onSize)));
}

void Connection::receiveBody(std::function<void(std::string_view)> onMessage) {
  auto onProgress = [this](const std::error_code &error, size_t done) -> size_t {
    lastHeard = steadyNow();
    countUseful(incoming, done - std::exchange(incomingDone, done));
    return error ? 0 : incomingSize;
  };
  asio::async_read(stream, asio::buffer(incoming), onProgress,
                   guarded([this, onProgress, onMessage = std::move(onMessage)] {
                     onProgress({}, incomingSize);
                     bool isMirror = carriesMirror(incoming);
                     countWire(/*isSent=*/false, isMirror);
                     if (onTransfer && !isMirror && !isHeartbeat(incoming))
                       onTransfer(false, incomingSize, incomingSince, lastHeard);
                     onMessage(incoming);
                   }));
}

void Connection::send(Packet packet, std::function<void()> onSent) {
  if (!open)
    return;
  waitingBytes += packet->size();
  lastQueued = steadyNow();
  outbox.push_back({std::move(packet), std::move(onSent), steadyNow()});
  if (outbox.size() == 1)
    sendPiece();
}

void Connection::sendPiece() {
  Outgoing &next = outbox.front();
  size_t bytes = std::min(shaper.pieceBytes(), next.packet->size() - next.writtenBytes);
  Shaper::Passage passage = shaper.book(next.ready, bytes);
  if (next.writtenBytes == 0)
    next.start = std::max(passage.start, lastSent);
  auto write = [this, &next, bytes, delay = passage.arrival - passage.end] {
    asio::async_write(stream, asio::buffer(next.packet->data() + next.writtenBytes, bytes),
                      guarded([this, bytes, delay] { finishPiece(bytes, steadyNow() - delay); }));
  };
  if (passage.arrival <= steadyNow())
    return write();
  timer.expires_at(steadyTime(passage.arrival));
  timer.async_wait(guarded(write));
}

void Connection::finishPiece(size_t bytes, Seconds linkFreed) {
  Outgoing &current = outbox.front();
  std::string_view frame = std::string_view(*current.packet).substr(kPacketPrefixBytes);
  bool isMirror = carriesMirror(frame);
  countUseful(frame, bytes);
  waitingBytes -= bytes;
  countWire(/*isSent=*/true, isMirror);
  current.writtenBytes += bytes;
  if (current.writtenBytes < current.packet->size())
    return sendPiece();

  Outgoing sent = std::move(current);
  outbox.pop_front();
  lastSent = linkFreed;
  if (onTransfer && !isMirror && !isHeartbeat(frame))
    onTransfer(true, sent.writtenBytes, sent.start, linkFreed);
  if (!outbox.empty())
    sendPiece();
  if (sent.onSent)
    sent.onSent();
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the handler may destroy the caller's text.
void Connection::close(std::string reason) {
  if (!std::exchange(open, false))
    return;
  std::shared_ptr self = shared_from_this();
  std::error_code ignored;
  std::ignore = stream.next_layer().close(ignored);
  timer.cancel();
  if (auto handler = std::exchange(onClosed, nullptr))
    handler(reason);
}

} // namespace neb
