#include "runtime/net/Pacer.h"

#include <algorithm>

namespace neb {
namespace {

/// In bytes a second.
constexpr double kFirstRate = 5e5, kLeastRate = 1e3, kMostRate = 1e10;
/// What headers leave of a stated bandwidth.
constexpr double kPayloadShare = 0.95;
/// Fewer bytes say little of a rate.
constexpr size_t kLeastSample = 4096;
/// A longer queue shows that the rate is too high.
constexpr Seconds kShortQueue{0.004};
constexpr Seconds kLongBacklog{0.2};
/// After so many calm reports the rate doubles with each.
constexpr double kReportsToDouble = 500;
/// A timer that fires this late costs the link nothing.
constexpr Seconds kCatchUp{0.002};
/// A pause shows in the reports only after a round trip.
constexpr Seconds kBetweenPauses{1};

} // namespace

Pacer::Pacer(double statedBitsPerSecond)
    : rate(statedBitsPerSecond > 0 ? kPayloadShare * statedBitsPerSecond / 8 : kFirstRate),
      calmReports(statedBitsPerSecond > 0 ? 0 : kReportsToDouble) {}

void Pacer::book(size_t bytes, Seconds now) {
  backlog = std::max(backlog - (now - booked).count() * rate, -kCatchUp.count() * rate);
  backlog += double(bytes);
  booked = now;
}

void Pacer::hear(const proto::Reception &report, size_t unacknowledgedBytes, Seconds now) {
  book(0, now);
  bool seemsFull = idleAt() > now + kLongBacklog;
  backlog = std::min(backlog, double(unacknowledgedBytes));
  if (report.bytes() < std::min<double>(kLeastSample, rate / 20) || !(report.busy_seconds() >= 0))
    return;
  double measured = double(report.bytes()) / report.busy_seconds();
  double grown = rate * (1 + std::min(1.0, calmReports / kReportsToDouble));
  if (Seconds queue(report.queue_seconds()); queue > kShortQueue) {
    rate = 0.98 * std::min(measured, rate / 0.98);
    calmReports = 0;
    if (now >= nextPause) {
      // A little longer than the queue, so that the other end sees an empty link again.
      backlog += std::min(queue + 3 * kShortQueue, Seconds(60)).count() * rate;
      nextPause = now + kBetweenPauses + queue;
    }
  } else if (report.has_queue_seconds()) {
    rate = std::clamp(measured, rate, grown);
    ++calmReports;
  } else if (seemsFull) {
    // Steps alone would keep all pieces back for ever, if the rate were too low.
    rate = std::clamp(measured, rate, 2 * rate);
  } else if (calmReports >= kReportsToDouble) {
    rate = std::min(measured, grown);
  }
  rate = std::clamp(rate, kLeastRate, kMostRate);
}

} // namespace neb
