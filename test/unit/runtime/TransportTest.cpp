#include "runtime/host/EventLoop.h"
#include "runtime/net/Hello.h"
#include "runtime/net/Session.h"
#include "runtime/net/Shaper.h"
#include "runtime/net/TcpTransport.h"
#include "runtime/net/Tls.h"
#include "test/unit/runtime/Expectations.h"
#include "test/unit/runtime/Loopback.h"

#include <openssl/ssl.h>
#include <poll.h>

#include <csignal>
#include <random>

namespace neb {
namespace {

TEST(Shaper, QueuesBytesAndOverlapsTheirJourneys) {
  Shaper shaper(8e6, Seconds(0.05));
  EXPECT_DOUBLE_EQ(shaper.book(Seconds(1), 100'000).arrival.count(), 1.125);
  EXPECT_DOUBLE_EQ(shaper.book(Seconds(1), 100'000).arrival.count(), 1.225);
  // An idle link saves up nothing.
  EXPECT_DOUBLE_EQ(shaper.book(Seconds(5), 100'000).arrival.count(), 5.125);
}

proto::Envelope numbered(uint64_t number, size_t bytes = 0) {
  proto::Envelope envelope;
  envelope.mutable_tensors()->set_task(number);
  envelope.mutable_tensors()->add_tensors()->set_data(std::string(bytes, 'x'));
  return envelope;
}

proto::Frame frameOf(const Packet &packet) {
  proto::Frame frame;
  frame.ParseFromString(packet->substr(kPacketPrefixBytes));
  return frame;
}

TEST(Session, DropsRepeatsAndForgetsWhatHasArrived) {
  Session sender(1), receiver(1);
  Packet first = sender.send(numbered(1))[0], second = sender.send(numbered(2))[0];
  EXPECT_FALSE(receiver.receive(frameOf(second)));
  EXPECT_EQ(must(receiver.receive(frameOf(first))).size(), 1);
  EXPECT_TRUE(must(receiver.receive(frameOf(first))).empty());
  must(sender.receive(receiver.heartbeat()));
  EXPECT_EQ(sender.unacknowledged(), std::deque{second});
}

TEST(Session, RestoresTheOrderOfWhatSeveralConnectionsCarry) {
  Session sender(1), receiver(1);
  std::vector<size_t> sizes = {10, 900'000, 0, 256 << 10, 600'000};
  std::vector<proto::Frame> frames;
  for (size_t bytes : sizes)
    for (const Packet &packet : sender.send(numbered(1, bytes), {}, Connections::Several))
      frames.insert(frames.end(), 2, frameOf(packet));
  EXPECT_GT(frames.size(), 4 * sizes.size());
  std::mt19937 random(1); // NOLINT(bugprone-random-generator-seed): the test must repeat.
  std::ranges::shuffle(frames, random);
  must(receiver.receive(sender.heartbeat({}, /*goodbye=*/true)));
  std::vector<size_t> received;
  for (const proto::Frame &frame : frames) {
    EXPECT_EQ(receiver.hasPeerLeft(), received == sizes);
    for (const proto::Envelope &envelope : must(receiver.receive(frame, Connections::Several)))
      received.push_back(envelope.tensors().tensors(0).data().size());
  }
  EXPECT_EQ(received, sizes);
}

TEST(Session, RefusesPartsOfTooLongAMessage) {
  Session sender(1), receiver(1, 300'000);
  std::vector<Packet> parts = sender.send(numbered(1, 900'000), {}, Connections::Several);
  EXPECT_TRUE(receiver.receive(frameOf(parts[0])));
  EXPECT_FALSE(receiver.receive(frameOf(parts[1])));
}

/// One cloud's transport, and what it has reported.
struct End : PeerEvents {
  void onConnected(CloudId, bool isNew) override { ++(isNew ? sessions : resumptions); }
  void onDisconnected(CloudId, std::string why) override { trouble = std::move(why); }
  void onMismatch(CloudId, std::string why) override { mismatch = std::move(why); }
  void onEnvelope(CloudId, proto::Envelope envelope) override {
    received.push_back(envelope.tensors().task());
  }

  int sessions = 0, resumptions = 0;
  std::string trouble, mismatch;
  std::vector<uint64_t> received;
  std::unique_ptr<TcpTransport> transport;
};

/// Clouds 1 and 2 are each linked to cloud 0, which listens.
class TransportTest : public testing::Test {
protected:
  TransportTest() {
    std::signal(SIGPIPE, SIG_IGN);
    for (CloudId cloud = 0; cloud < 3; ++cloud) {
      proto::Cloud &entry = *bundles[0].add_clouds();
      entry.set_name(fmt::format("cloud{}", cloud));
      entry.set_public_key(must(ensureKey(folder / entry.name())));
      if (cloud > 0)
        bundles[0].add_links()->set_second(cloud);
    }
    bundles[1] = bundles[0];
    bundles[1].set_cloud(1);
    options[0].listenDescriptor = port.lend();
    options[1].dial[0] = port.address();
  }

  PrivateKey keyOf(const std::string &name) {
    must(ensureKey(folder / name));
    return must(readPrivateKey(folder / name));
  }

  void start(CloudId cloud) {
    options[cloud].key = keyOf(fmt::format("cloud{}", cloud));
    End &end = ends[cloud];
    end.transport = must(TcpTransport::create(bundles[cloud], settings[cloud], options[cloud]));
    end.transport->start(
        [this, &end](auto event) { loop.post([&end, event = std::move(event)] { event(end); }); });
  }

  void waitFor(const std::function<bool()> &condition) {
    SteadyClock clock;
    for (Seconds start = clock.now(); !condition(); loop.turn(Seconds(0.01)))
      if (clock.now() - start > Seconds(60))
        throw std::runtime_error("timed out");
  }

  void connectBoth() {
    start(1);
    start(0);
    waitFor([&] { return ends[0].sessions > 0 && ends[1].sessions > 0; });
  }

  void expectUndisturbed() {
    ends[1].transport->send(0, numbered(7));
    waitFor([&] { return !ends[0].received.empty(); });
    EXPECT_EQ(ends[0].sessions + ends[0].resumptions, 1);
    EXPECT_EQ(ends[0].mismatch, "");
  }

  /// Speaks TLS to cloud 0, and gives all that it answers before it closes the connection.
  std::string visit(const PrivateKey &key, const std::string &bytes, int version = TLS1_3_VERSION) {
    std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> context(SSL_CTX_new(TLS_method()),
                                                              SSL_CTX_free);
    std::vector<std::string> trusted = {bundles[0].clouds(0).public_key()};
    if (key)
      must(configureTls(*context, key, trusted));
    SSL_CTX_set_min_proto_version(context.get(), version);
    SSL_CTX_set_max_proto_version(context.get(), version);
    std::unique_ptr<SSL, decltype(&SSL_free)> tls(SSL_new(context.get()), SSL_free);
    Descriptor socket = port.connect();
    SSL_set_fd(tls.get(), socket.get());
    std::string answer;
    if (SSL_connect(tls.get()) == 1 && SSL_write(tls.get(), bytes.data(), int(bytes.size())) > 0)
      for (char letter = 0; SSL_read(tls.get(), &letter, 1) == 1;)
        answer += letter;
    return answer;
  }

  std::string helloFrom(const std::string &name) {
    proto::Hello hello = helloOf(bundles[0], settings[0]);
    hello.set_cloud(name);
    return *toPacket(hello);
  }

  sim::ScratchFolder folder;
  Port port;
  EventLoop loop;
  std::array<proto::Bundle, 2> bundles;
  std::array<RunSettings, 2> settings;
  std::array<NetworkOptions, 2> options;
  std::array<End, 2> ends;
};

TEST_F(TransportTest, DeliversAllBeforeItCloses) {
  connectBoth();
  for (uint64_t number : {1, 2, 3})
    ends[1].transport->send(0, numbered(number, 3'000'000));
  ends[1].transport->close();
  waitFor([&] { return ends[0].trouble == "it has stopped"; });
  EXPECT_EQ(ends[0].received, (std::vector<uint64_t>{1, 2, 3}));
  EXPECT_NEAR(ends[0].transport->traffic().receivedBytes, 9e6, 0.01 * 9e6);
  EXPECT_NEAR(ends[1].transport->traffic().sentBytes, 9e6, 0.01 * 9e6);
}

TEST_F(TransportTest, EndsThatDialEachOtherSettleOnOneSession) {
  Port other;
  options[1].listenDescriptor = other.lend();
  options[0].dial[1] = other.address();
  connectBoth();
  // What is sent may be lost only with a session, and each end then hears of a new one.
  int sessionsSeen = 0;
  waitFor([&] {
    if (std::exchange(sessionsSeen, ends[1].sessions) != ends[1].sessions)
      ends[1].transport->send(0, numbered(1));
    return !ends[0].received.empty();
  });
}

TEST_F(TransportTest, ARestartedPeerGetsANewSession) {
  connectBoth();
  ends[1].transport.reset();
  ends[0].transport->send(1, numbered(1));
  start(1);
  waitFor([&] { return ends[0].sessions == 2; });
  ends[0].transport->send(1, numbered(2));
  waitFor([&] { return !ends[1].received.empty(); });
  EXPECT_EQ(ends[1].received, std::vector<uint64_t>{2});
}

TEST_F(TransportTest, LosesNothingWhenConnectionsBreakOrFallSilent) {
  Port middlebox;
  options[1].dial[0] = middlebox.address();
  options[0].silenceLimit = options[1].silenceLimit = Seconds(1);
  // It resets connections in mid-message, and leaves the second open and dead.
  std::atomic<bool> isOver = false;
  std::vector<Descriptor> dead;
  std::jthread relay([&] {
    for (int count = 1; !isOver; ++count) {
      std::array<Descriptor, 2> sides = {middlebox.accept(), port.connect()};
      std::array<pollfd, 2> watch = {{{sides[0].get(), POLLIN}, {sides[1].get(), POLLIN}}};
      std::array<char, 4096> buffer{};
      for (ssize_t moved = 0, size = 1; size > 0 && (count > 3 || moved < 150'000); moved += size) {
        poll(watch.data(), 2, -1);
        int from = watch[0].revents ? 0 : 1;
        size = read(sides[from].get(), buffer.data(), buffer.size());
        size = size > 0 ? write(sides[1 - from].get(), buffer.data(), size) : 0;
      }
      if (count == 2)
        std::ranges::move(sides, std::back_inserter(dead));
    }
  });
  connectBoth();
  std::vector<uint64_t> sent;
  for (uint64_t number = 0; number < 20; ++number)
    ends[1].transport->send(0, numbered(sent.emplace_back(number), 40'000));
  waitFor([&] { return ends[0].received.size() >= sent.size(); });
  isOver = true;
  ends[1].transport->close();
  EXPECT_EQ(ends[0].received, sent);
  EXPECT_EQ(ends[0].sessions, 1);
  EXPECT_GE(ends[0].resumptions, 3);
}

TEST_F(TransportTest, ACrawlingMessageIsNotSilence) {
  bundles[1].mutable_links(0)->set_bits_per_second(80'000);
  options[1].slowLinks = true;
  options[0].silenceLimit = Seconds(1.5);
  connectBoth();
  Seconds start = SteadyClock().now();
  ends[1].transport->send(0, numbered(1, 20'000));
  waitFor([&] { return !ends[0].received.empty(); });
  EXPECT_GE(SteadyClock().now() - start, Seconds(2));
  EXPECT_EQ(ends[0].resumptions, 0);
}

TEST_F(TransportTest, BackgroundEnvelopesGiveWay) {
  bundles[1].mutable_links(0)->set_bits_per_second(800'000);
  options[1].slowLinks = true;
  connectBoth();
  ends[1].transport->send(0, numbered(1, 100'000));
  ends[1].transport->sendWhenIdle(0, numbered(2));
  ends[1].transport->send(0, numbered(3));
  waitFor([&] { return ends[0].received.size() == 3; });
  EXPECT_EQ(ends[0].received, (std::vector<uint64_t>{1, 3, 2}));
}

TEST_F(TransportTest, BothEndsHearWhichSettingDiffers) {
  settings[0].steps = 600;
  settings[1].steps = 900;
  start(0);
  start(1);
  waitFor([&] { return !ends[0].mismatch.empty() && !ends[1].mismatch.empty(); });
  EXPECT_TRUE(ends[0].mismatch.starts_with("train.steps is 900 there and 600 here"));
  EXPECT_TRUE(ends[1].mismatch.starts_with("train.steps is 600 there and 900 here"));
  EXPECT_EQ(ends[0].sessions + ends[1].sessions, 0);
}

TEST(Hello, ComparesVersionAndPlanButNotLocalSettings) {
  proto::Bundle bundle;
  bundle.add_clouds();
  proto::Hello ours = helloOf(bundle, {});
  proto::Hello theirs = helloOf(bundle, {.keepCheckpoints = 9, .peerTimeout = Seconds(1)});
  EXPECT_FALSE(findMismatch(ours, theirs));
  theirs.set_plan_hash("other");
  EXPECT_TRUE(findMismatch(ours, theirs)->starts_with("its bundle has plan other"));
  theirs.set_version(99);
  EXPECT_TRUE(findMismatch(ours, theirs)->starts_with("it speaks protocol version 99"));
}

TEST_F(TransportTest, DoesNotTrustAListenerWithAnotherKey) {
  bundles[1].mutable_clouds(0)->set_public_key(publicKeyText(*keyOf("elsewhere")));
  start(0);
  start(1);
  waitFor([&] { return !ends[1].mismatch.empty(); });
  EXPECT_NE(ends[1].mismatch.find("does not have that cloud's key"), std::string::npos);
  EXPECT_EQ(ends[0].sessions + ends[1].sessions, 0);
}

TEST_F(TransportTest, TellsUnprovenClientsNothing) {
  connectBoth();
  EXPECT_EQ(visit(nullptr, helloFrom("cloud1")), "") << "no certificate";
  EXPECT_EQ(visit(keyOf("another-job"), helloFrom("cloud1")), "") << "another job's";
  EXPECT_EQ(visit(keyOf("cloud2"), helloFrom("cloud1")), "") << "another cloud's name";
  EXPECT_EQ(visit(keyOf("cloud2"), helloFrom("cloud2"), TLS1_2_VERSION), "") << "an older TLS";
  EXPECT_EQ(visit(keyOf("cloud2"), "\xff\xff\xff\x7f"), "") << "an oversized hello";
  expectUndisturbed();
}

TEST_F(TransportTest, DropsAPeerThatSendsAnOversizedFrame) {
  start(0);
  EXPECT_NE(visit(keyOf("cloud2"), helloFrom("cloud2") + "\xff\xff\xff\xff"), "");
  waitFor([&] { return ends[0].trouble.starts_with("it sent a frame of 4294967295 bytes"); });
}

TEST_F(TransportTest, IdleConnectionsAreClosedAndKeepNoPeerOut) {
  options[0].silenceLimit = options[1].silenceLimit = Seconds(2);
  std::vector<Descriptor> idle(200);
  std::ranges::generate(idle, [&] { return port.connect(); });
  connectBoth();
  for (const Descriptor &socket : idle) {
    char letter = 0;
    EXPECT_LE(read(socket.get(), &letter, 1), 0);
  }
  expectUndisturbed();
}

} // namespace
} // namespace neb
