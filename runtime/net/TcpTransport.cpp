#include "runtime/net/TcpTransport.h"

#include "runtime/log/Log.h"
#include "runtime/net/Hello.h"
#include "runtime/net/Link.h"
#include "runtime/net/Listener.h"
#include "runtime/net/Tls.h"

#include <asio/io_context.hpp>
#include <asio/post.hpp>

#include <random>
#include <thread>

namespace neb {
namespace {

using asio::ip::tcp;

constexpr Seconds kSweepInterval{0.05};
constexpr Seconds kFirstBackOff{0.05};
/// With the time-out of a dial, this bounds how long a peer that has returned goes unnoticed.
constexpr Seconds kMaxBackOff{2};
constexpr Seconds kConnectLimit{5};
constexpr Seconds kCloseLimit{20};

class Network final : public TcpTransport {
public:
  Network(const proto::Bundle &bundle, const RunSettings &settings, NetworkOptions options)
      : bundle(bundle), settings(settings), options(std::move(options)) {
    for (const proto::Link &spec : bundle.links()) {
      if (spec.first() != bundle.cloud() && spec.second() != bundle.cloud())
        continue;
      CloudId peer = spec.first() == bundle.cloud() ? spec.second() : spec.first();
      Link &link = links.try_emplace(peer, context, bundle, peer).first->second;
      if (this->options.slowLinks)
        link.shaper = Shaper(spec.bits_per_second(), Seconds(spec.rtt_seconds()));
      trustedKeys.push_back(bundle.clouds(int(peer)).public_key());
    }
  }

  ~Network() override {
    context.stop();
    if (thread.joinable())
      thread.join();
  }

  Status open() {
    if (links.empty())
      return {};
    NEB_TRY(configureTls(*tls.native_handle(), options.key, trustedKeys));
    NEB_ASSIGN(Descriptor socket, openListener(options));
    // Asio reads the family from each address, whichever protocol it is told here.
    if (socket)
      acceptor.assign(tcp::v6(), socket.release());
    return {};
  }

  void start(Post postEvent) override {
    post = std::move(postEvent);
    if (links.empty())
      return;
    asio::post(context, [this] { sweep(); });
    thread = std::thread([this] { context.run(); });
  }

  void send(CloudId peer, proto::Envelope envelope) override {
    asio::post(context, [&link = links.at(peer), envelope = std::move(envelope)]() mutable {
      link.send(std::move(envelope));
    });
  }

  void sendWhenIdle(CloudId peer, proto::Envelope envelope) override {
    asio::post(context, [&link = links.at(peer), envelope = std::move(envelope)]() mutable {
      link.sendWhenIdle(std::move(envelope));
    });
  }

  Traffic traffic() const override {
    return {meter.sentBytes, meter.receivedBytes, meter.usefulBytes};
  }

  LinkFigures figuresOf(CloudId peer) const override { return links.at(peer).figures(); }

  void close() override {
    if (!thread.joinable())
      return;
    // The peer closes the connection once it has read the goodbye, and so all before it.
    asio::post(context, [this] {
      closingSince = steadyNow();
      for (auto &[peer, link] : links)
        if (link.connection)
          link.sendHeartbeat(/*goodbye=*/true);
    });
    thread.join();
  }

private:
  const std::string &nameOf(CloudId cloud) const { return bundle.clouds(int(cloud)).name(); }

  Seconds heartbeatInterval() const { return options.silenceLimit / 10; }

  /// Does all that depends on time.
  void sweep() {
    for (auto &[peer, link] : links)
      tend(link);
    while (!strangers.empty() && strangers.front()->age() > options.silenceLimit)
      strangers.front()->close("it did not complete the handshake in time");
    if (acceptor.is_open() && !isAccepting)
      accept();
    bool isQuiet = std::ranges::none_of(
        links, [](const auto &entry) { return entry.second.connection != nullptr; });
    if (closingSince && (isQuiet || steadyNow() - *closingSince > kCloseLimit))
      return context.stop();
    timer.expires_at(steadyTime(steadyNow() + kSweepInterval));
    timer.async_wait([this](const std::error_code &) { sweep(); });
  }

  void tend(Link &link) {
    if (link.connection) {
      if (link.connection->silence() > options.silenceLimit + link.shaper.roundTrip())
        return link.connection->close(
            fmt::format("nothing came from it for {}", formatSeconds(options.silenceLimit)));
      if (steadyNow() - link.lastHeartbeat > heartbeatInterval())
        link.sendHeartbeat();
      tendFurther(link);
    } else if (link.dial) {
      if (link.dialDeadline && steadyNow() > *link.dialDeadline)
        link.dial->close("it does not answer");
    } else if (options.dial.contains(link.peer) && steadyNow() >= link.nextDial && !closingSince) {
      dial(link);
    }
  }

  /// A further connection that fails to come about is no loss, and is not tried again.
  void tendFurther(Link &link) {
    while (!link.furtherDials.empty() && link.furtherDials.front()->age() > options.silenceLimit)
      link.furtherDials.front()->close("it does not answer");
    for (const ConnectionPtr &other : link.further) {
      if (other->silence() > options.silenceLimit + link.shaper.roundTrip())
        return other->close("one of its connections fell silent");
      if (other->sinceSent() > heartbeatInterval())
        other->send(toPacket(link.session.heartbeat(steadyNow())));
    }
    if (closingSince || !link.needsFurtherConnections() ||
        std::exchange(link.hasDialledFurther, true))
      return;
    while (link.furtherDials.size() < kMostFurtherConnections)
      dialFurther(link);
  }

  void dialFurther(Link &link) {
    Connection &connection =
        *link.furtherDials.emplace_back(std::make_shared<Connection>(tcp::socket(context), tls));
    connection.onClosed = [&link, &connection](const std::string &) {
      std::erase(link.furtherDials, connection.shared_from_this());
      // The other end may have sent frames on it already.
      if (connection.hasSent())
        link.connection->close("one of its connections broke");
    };
    auto onHello = [this, &link, &connection](Link &answerer, const proto::Hello &theirs) {
      if (&answerer != &link || theirs.session() != link.session.id())
        return connection.close("another process answers");
      std::erase(link.furtherDials, link.further.emplace_back(connection.shared_from_this()));
      carry(link, connection);
    };
    connection.connect(link.connection->endpoint(), [this, &link, &connection, onHello] {
      connection.secure(asio::ssl::stream_base::client, [this, &link, &connection, onHello] {
        proto::Hello hello = ourHello(link.session.id());
        hello.set_is_further(true);
        connection.send(toPacket(hello));
        receiveHello(connection, onHello);
      });
    });
  }

  void backOff(Link &link, std::string reason) {
    // The jitter parts two ends that dial each other at the same moment.
    Seconds wait = std::min(kMaxBackOff, kFirstBackOff * (1 << std::min(link.failedDials++, 8U)));
    link.nextDial = steadyNow() + wait * std::uniform_real_distribution(0.5, 1.0)(entropy);
    post([peer = link.peer, reason = std::move(reason)](PeerEvents &events) {
      events.onDisconnected(peer, reason);
    });
  }

  void reportMismatch(const Link &link, std::string reason) {
    post([peer = link.peer, reason = std::move(reason)](PeerEvents &events) {
      events.onMismatch(peer, reason);
    });
  }

  void dial(Link &link) {
    const Address &address = options.dial.at(link.peer);
    ConnectionPtr connection = link.dial = std::make_shared<Connection>(tcp::socket(context), tls);
    link.dialDeadline.reset();
    connection->onClosed = [this, &link, &address](const std::string &reason) {
      bool isStranger = hasUntrustedKey(link.dial->tls());
      link.dial.reset();
      backOff(link, fmt::format("{}: {}", address.text(), reason));
      if (isStranger)
        reportMismatch(link, fmt::format("what answers at {} does not have that cloud's key; check "
                                         "the address, and that all bundles were compiled together",
                                         address.text()));
    };
    // The name is looked up each time, since a cloud may come back at another address. The
    // name server may be slow, and the system has limits of its own for that.
    resolver.async_resolve(
        address.host, std::to_string(address.port), tcp::resolver::numeric_service,
        [this, &link, connection](const std::error_code &error, const auto &results) {
          if (error || results.empty())
            connection->close(error.message());
          if (!connection->isOpen())
            return;
          tcp::endpoint endpoint = *std::next(results.begin(), link.failedDials % results.size());
          link.dialDeadline = steadyNow() + kConnectLimit;
          connection->connect(endpoint, [this, &link] {
            *link.dialDeadline += options.silenceLimit;
            link.dial->secure(asio::ssl::stream_base::client, [this, &link] { greet(link); });
          });
        });
  }

  proto::Hello ourHello(uint64_t session = 0) const {
    proto::Hello hello = helloOf(bundle, settings);
    hello.set_session(session);
    hello.set_run(options.runId());
    hello.set_probing(options.probing);
    return hello;
  }

  /// Reads a hello, and checks that its cloud is the peer whose key the connection has proved.
  void receiveHello(Connection &connection,
                    std::function<void(Link &, const proto::Hello &)> onHello) {
    connection.receive(
        kMaxHelloBytes, [this, &connection, onHello = std::move(onHello)](std::string_view bytes) {
          proto::Hello theirs;
          if (!theirs.ParseFromArray(bytes.data(), int(bytes.size())))
            return connection.close("its hello is malformed");
          for (auto &[peer, link] : links)
            if (nameOf(peer) == theirs.cloud() &&
                bundle.clouds(int(peer)).public_key() == peerKeyOf(connection.tls()))
              return onHello(link, theirs);
          connection.close(
              fmt::format("it calls itself \"{:.64}\" without that cloud's key", theirs.cloud()));
        });
  }

  void greet(Link &link) {
    link.dial->send(toPacket(ourHello(link.session.id())));
    receiveHello(
        *link.dial, [this, &link, asked = steadyNow()](Link &answerer, const proto::Hello &theirs) {
          std::optional<std::string> mismatch = findMismatch(ourHello(), theirs);
          if (&answerer != &link)
            mismatch = fmt::format("cloud \"{}\" answers at its address", nameOf(answerer.peer));
          if (!mismatch && theirs.is_taken())
            return link.dial->close("another process of this cloud is connected to it");
          if (!mismatch) {
            adopt(link, std::move(link.dial), theirs.session());
            // Shaping is by connection, so further ones would not be slowed as one link.
            if (!options.slowLinks)
              link.roundTrip = steadyNow() - asked;
            return;
          }
          link.dial->close(*mismatch);
          reportMismatch(link, *mismatch);
        });
  }

  void accept() {
    isAccepting = true;
    acceptor.async_accept([this](const std::error_code &error, tcp::socket socket) {
      isAccepting = false;
      if (error || closingSince)
        return; // The next sweep tries again, so a lack of descriptors does not spin.
      if (strangers.size() == kMaxHandshakes)
        strangers.front()->close("too many connections are in their handshake");
      Connection &connection =
          *strangers.emplace_back(std::make_shared<Connection>(std::move(socket), tls));
      connection.onClosed = [this, &connection](const std::string &why) {
        refuse(connection, why);
      };
      connection.secure(asio::ssl::stream_base::server, [this, &connection] {
        receiveHello(connection, [this, &connection](Link &link, const proto::Hello &theirs) {
          answer(connection.shared_from_this(), link, theirs);
        });
      });
      accept();
    });
  }

  void refuse(Connection &connection, const std::string &reason) {
    // A public port is probed all day, and the log must not fill with it.
    ++refusals;
    if (std::has_single_bit(refusals) || refusals <= 8)
      logInfo("refused a connection from {}: {}", connection.remote(),
              hasUntrustedKey(connection.tls()) ? "its key is not a peer's in this job" : reason);
    std::erase(strangers, connection.shared_from_this());
  }

  void answer(const ConnectionPtr &connection, Link &link, const proto::Hello &theirs) {
    if (theirs.is_further())
      return answerFurther(connection, link, theirs);
    proto::Hello ours = ourHello();
    std::optional<std::string> mismatch = findMismatch(ours, theirs);
    // A second process with a peer's key, started by mistake, must not push the first one out.
    ours.set_is_taken(link.connection && theirs.session() != link.session.id() &&
                      link.connection->silence() < 3 * heartbeatInterval());
    if (mismatch || ours.is_taken()) {
      // It hears our side too, so that its user is told the same.
      return connection->send(toPacket(ours), [this, &link, raw = connection.get(), mismatch] {
        raw->close(mismatch.value_or("its cloud is connected already"));
        if (mismatch && !link.connection)
          reportMismatch(link, *mismatch);
      });
    }
    uint64_t session = link.session.id();
    if (session == 0 || session != theirs.session())
      session = std::uniform_int_distribution<uint64_t>(1)(entropy);
    std::erase(strangers, connection);
    connection->send(toPacket(ourHello(session)));
    adopt(link, connection, session);
  }

  void answerFurther(const ConnectionPtr &connection, Link &link, const proto::Hello &theirs) {
    if (!link.connection || theirs.session() != link.session.id() ||
        link.further.size() == kMostFurtherConnections)
      return connection->close("its first connection is gone");
    std::erase(strangers, link.further.emplace_back(connection));
    connection->send(toPacket(ourHello(link.session.id())));
    carry(link, *connection);
  }

  /// Older connections give way, since they may be dead without our knowing.
  void adopt(Link &link, ConnectionPtr connection, uint64_t session) {
    link.dropConnections();
    link.connection = std::move(connection);
    link.failedDials = 0;
    carry(link, *link.connection);
    post([peer = link.peer, isNew = link.resume(session)](PeerEvents &to) {
      to.onConnected(peer, isNew);
    });
    if (closingSince)
      link.sendHeartbeat(/*goodbye=*/true);
  }

  /// A link's connections break together, and the next one carries again what they may have lost.
  void carry(Link &link, Connection &connection) {
    connection.carryLink(link.shaper, meter);
    connection.onClosed = [this, &link](const std::string &reason) {
      link.dropConnections();
      backOff(link, reason);
    };
    if (options.trace)
      connection.onTransfer = std::bind_front(&Network::traceTransfer, this, link.peer);
    receiveFrames(link, connection);
  }

  void receiveFrames(Link &link, Connection &connection) {
    connection.receive(link.maxFrameBytes, [this, &link, &connection](std::string_view bytes) {
      Result<std::vector<proto::Envelope>> received = link.receive(bytes);
      if (!received)
        return connection.close(received.error().message);
      for (proto::Envelope &envelope : *received)
        post([peer = link.peer, envelope = std::move(envelope)](PeerEvents &events) mutable {
          events.onEnvelope(peer, std::move(envelope));
        });
      if (link.session.hasPeerLeft())
        return connection.close("it has stopped");
      receiveFrames(link, connection);
    });
  }

  void traceTransfer(CloudId peer, bool isSent, size_t bytes, Seconds start, Seconds end) const {
    std::string track = (isSent ? "to " : "from ") + nameOf(peer);
    options.trace->record({track, "transfer", track, steadyTime(start), steadyTime(end)},
                          {{"bytes", bytes}});
  }

  const proto::Bundle &bundle;
  RunSettings settings;
  NetworkOptions options;
  std::vector<std::string> trustedKeys;
  TrafficMeter meter;
  Post post;
  std::random_device entropy;

  asio::ssl::context tls{asio::ssl::context::tls};
  asio::io_context context{1};
  asio::steady_timer timer{context};
  tcp::acceptor acceptor{context};
  tcp::resolver resolver{context};
  std::map<CloudId, Link> links;
  std::deque<ConnectionPtr> strangers; ///< Accepted, and yet to say who they are. Oldest first.
  bool isAccepting = false;
  uint64_t refusals = 0;
  std::optional<Seconds> closingSince;
  std::thread thread;
};

} // namespace

Result<std::unique_ptr<TcpTransport>> TcpTransport::create(const proto::Bundle &bundle,
                                                           const RunSettings &settings,
                                                           NetworkOptions options) {
  auto network = std::make_unique<Network>(bundle, settings, std::move(options));
  NEB_TRY(network->open());
  return network;
}

} // namespace neb
