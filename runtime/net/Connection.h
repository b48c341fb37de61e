// One TLS connection that carries sized messages. Only the network thread touches it.
#pragma once

#include "runtime/net/Session.h"
#include "runtime/net/Shaper.h"

#include <asio/ip/tcp.hpp>
#include <asio/ssl/stream.hpp>
#include <asio/steady_timer.hpp>

#include <atomic>
#include <functional>

namespace neb {

/// The counters behind `Traffic`, which other threads read.
struct TrafficMeter {
  std::atomic<uint64_t> sentBytes = 0, receivedBytes = 0, usefulBytes = 0;
};

inline Seconds steadyNow() { return std::chrono::steady_clock::now().time_since_epoch(); }

inline std::chrono::steady_clock::time_point steadyTime(Seconds time) {
  return std::chrono::steady_clock::time_point(
      std::chrono::ceil<std::chrono::steady_clock::duration>(time));
}

/// Any fault closes the connection, after which no handler but `onClosed` runs.
class Connection : public std::enable_shared_from_this<Connection> {
public:
  Connection(asio::ip::tcp::socket socket, asio::ssl::context &tls);

  void connect(const asio::ip::tcp::endpoint &endpoint, std::function<void()> onConnected);
  void secure(asio::ssl::stream_base::handshake_type role, std::function<void()> onSecured);

  /// Reads one message, unless its size is above `maxBytes`.
  void receive(size_t maxBytes, std::function<void(std::string_view)> onMessage);
  void send(Packet packet, std::function<void()> onSent = nullptr);
  void close(std::string reason);

  /// From now on the connection is slowed, and its traffic counted.
  void carryLink(Shaper shaper, TrafficMeter &meter);

  const SSL &tls() { return *stream.native_handle(); }
  const std::string &remote() const { return remoteName; }
  bool isOpen() const { return open; }
  /// What the kernel has yet to take.
  size_t backlog() const { return waitingBytes; }
  bool hasSent() const { return lastQueued.has_value(); }
  Seconds sinceSent() const { return steadyNow() - lastQueued.value_or(created); }
  /// Where it was dialled.
  const asio::ip::tcp::endpoint &endpoint() const { return dialled; }
  Seconds age() const { return steadyNow() - created; }
  Seconds silence() const { return steadyNow() - lastHeard; }

  std::function<void(const std::string &reason)> onClosed;
  /// Told of each message that is neither a heartbeat nor part of a mirror.
  std::function<void(bool isSent, size_t bytes, Seconds start, Seconds end)> onTransfer;

private:
  struct Outgoing {
    Packet packet;
    std::function<void()> onSent;
    Seconds ready;
    Seconds start{};
    size_t writtenBytes = 0;
  };

  /// An Asio handler that keeps this object alive, and runs `action` only if all is well.
  template <typename Action>
  auto guarded(Action action);

  void receiveBody(std::function<void(std::string_view)> onMessage);
  void sendPiece();
  void finishPiece(size_t bytes, Seconds linkFreed);
  void countUseful(std::string_view frame, size_t movedBytes);
  /// Counts what has moved one way since the last call.
  void countWire(bool isSent, bool isMirror);

  asio::ssl::stream<asio::ip::tcp::socket> stream;
  asio::steady_timer timer;
  asio::ip::tcp::endpoint dialled;
  std::string remoteName;
  bool open = true;
  Seconds created = steadyNow();
  Seconds lastHeard = created;

  uint32_t incomingSize = 0;
  std::string incoming;
  size_t incomingDone = 0;
  Seconds incomingSince{};

  std::deque<Outgoing> outbox;
  size_t waitingBytes = 0;
  std::optional<Seconds> lastQueued;
  Seconds lastSent{};
  Shaper shaper;
  TrafficMeter *meter = nullptr;
  uint64_t countedSent = 0, countedReceived = 0;
};

} // namespace neb
