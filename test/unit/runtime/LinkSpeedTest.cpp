// What measures a link and acts on its speed, in virtual time.
#include "runtime/engine/CodecChooser.h"
#include "runtime/net/ArrivalGauge.h"
#include "runtime/net/Pacer.h"
#include "runtime/net/Shaper.h"

#include <cmath>
#include <gtest/gtest.h>
#include <span>

namespace neb {
namespace {

/// One direction of a link, whose far end has another clock.
struct Path {
  Seconds send(size_t bytes, Seconds now, bool isMirror = false) {
    constexpr Seconds kClockOffset{-1234.5};
    proto::Frame frame;
    frame.set_sequence(bytes > 0);
    frame.set_sent_micros(int64_t((now + kClockOffset).count() * 1e6));
    frame.set_is_mirror(isMirror);
    if (isMirror)
      frame.mutable_envelope()->mutable_piece();
    Seconds arrival = shaper.book(now, bytes).arrival;
    underWay.push_back({frame, bytes, arrival});
    return arrival - now - shaper.roundTrip() / 2;
  }

  void deliver(Seconds now) {
    for (; !underWay.empty() && underWay.front().arrival <= now; underWay.pop_front())
      gauge.note(underWay.front().frame, underWay.front().bytes, underWay.front().arrival);
  }

  struct Flight {
    proto::Frame frame;
    size_t bytes;
    Seconds arrival;
  };
  Shaper shaper;
  ArrivalGauge gauge;
  std::deque<Flight> underWay;
};

TEST(ArrivalGauge, FindsTheRateOfALinkThatIsMostlyIdleOrFull) {
  for (double gap : {1.0, 0.001}) {
    Path path{Shaper(8e6, Seconds(0.15))};
    path.send(0, Seconds(9));
    for (int index = 0; index < 4; ++index)
      path.send(50'000, Seconds(10 + index * gap));
    path.deliver(Seconds(100));
    EXPECT_NEAR(path.gauge.total().busy.count(), 0.2, 1e-4);
  }
}

struct Outcome {
  double mirroredBytes = 0;
  Seconds stepsWait{}; ///< The mean time for a step's message to leave, beyond its own.
};

/// A mirror for a minute, beside steps that send so much every 100 ms.
Outcome mirrorOver(double bitsPerSecond, double stated, size_t stepBytes) {
  constexpr Seconds kTick{0.001}, kRoundTrip{0.15};
  constexpr int kTicks = 60'000;
  Path path{Shaper(bitsPerSecond, kRoundTrip)};
  Pacer pacer(stated);
  std::deque<std::pair<Seconds, proto::Reception>> reports;
  Outcome outcome;
  for (int tick = 0; tick < kTicks; ++tick) {
    Seconds now = tick * kTick;
    if (tick % 1000 == 0)
      path.send(0, now);
    path.deliver(now);
    if (tick % 100 == 0)
      reports.emplace_back(now + kRoundTrip / 2, path.gauge.takeReception());
    for (; !reports.empty() && reports.front().first <= now; reports.pop_front())
      pacer.hear(reports.front().second, SIZE_MAX, now);
    if (tick % 100 == 50 && stepBytes > 0) {
      pacer.book(stepBytes, now);
      Seconds own(8.0 * double(stepBytes) / bitsPerSecond);
      outcome.stepsWait += (path.send(stepBytes, now) - own) * 100 / kTicks;
    }
    while (pacer.idleAt() <= now) {
      auto bytes = size_t(pacer.bytesPerSecond() / 200);
      pacer.book(bytes, now);
      path.send(bytes, now, /*isMirror=*/true);
      outcome.mirroredBytes += double(bytes);
    }
  }
  return outcome;
}

TEST(Pacer, FillsWhatStepsLeaveOfALinkAndHardlyDelaysThem) {
  for (double real : {1e6, 5e7, 1e9})
    for (double stated : {0.0, real, 3 * real, real / 3})
      for (double busy : {0.0, 0.5}) {
        SCOPED_TRACE(testing::Message() << real << " stated as " << stated << ", busy " << busy);
        Outcome outcome = mirrorOver(real, stated, size_t(busy * real / 80));
        double room = (1 - busy) * 60 * real / 8;
        EXPECT_GT(outcome.mirroredBytes, 0.85 * room);
        EXPECT_LT(outcome.mirroredBytes, 1.01 * room);
        EXPECT_LT(outcome.stepsWait.count(), real > 1e6 ? 0.025 : 0.1);
      }
}

/// Steps of half a second, whose 16 micro-batches send 50,000 values each. The link lets so many
/// bytes of each through at once.
std::vector<int> follow(CodecChooser &chooser, double bitsPerSecond, int steps, double burst = 0) {
  std::vector<int> chosen;
  while (std::ssize(chosen) < steps) {
    double bytes = 50'000.0 * chooser.bits() / 8;
    chooser.note({uint64_t(16 * bytes),
                  Seconds(16 * 8 * std::max(0.0, bytes - burst) / bitsPerSecond), Seconds(0.5),
                  16});
    chosen.push_back(chooser.bits());
  }
  return chosen;
}

TEST(CodecChooser, FollowsALinkDownAndUpWithinThreeSteps) {
  CodecChooser chooser(32);
  EXPECT_EQ(follow(chooser, 1e10, 4), (std::vector{32, 32, 32, 32}));
  EXPECT_EQ(follow(chooser, 1e8, 5), (std::vector{32, 8, 8, 8, 8}));
  EXPECT_EQ(follow(chooser, 1e7, 5), (std::vector{8, 4, 4, 4, 4}));
  EXPECT_EQ(follow(chooser, 1e8, 5), (std::vector{4, 4, 8, 8, 8}));
  EXPECT_EQ(follow(chooser, 1e10, 4), (std::vector{8, 8, 32, 32}));
}

TEST(CodecChooser, TakesNoFewerBitsThanItMay) {
  CodecChooser chooser(32, 5);
  EXPECT_EQ(follow(chooser, 1e6, 3), (std::vector{5, 5, 5}));
}

TEST(CodecChooser, IgnoresOneSlowStepUnlessItIsVerySlow) {
  CodecChooser chooser(32);
  for (double rate : {1e10, 2e7, 1e10, 1e10, 2e7, 1e10})
    EXPECT_EQ(follow(chooser, rate, 1)[0], 32);
  EXPECT_EQ(follow(chooser, 1e6, 1)[0], 4);
}

TEST(CodecChooser, SettlesOnAnySteadyLinkThoughBurstsFlatterIt) {
  for (int power = 0; power < 100; ++power) {
    CodecChooser chooser(32);
    double rate = 1e6 * std::pow(1.1, power);
    std::vector<int> chosen = follow(chooser, rate, 100, 16'384);
    EXPECT_EQ(std::ranges::count(std::span(chosen).subspan(10), chosen.back()), 90) << rate;
  }
}

} // namespace
} // namespace neb
