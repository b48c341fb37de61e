// Tells when one direction of a link is idle. The kernel cannot: it takes bytes long before they
// leave, and the slowest hop's queue may be in any router. So this keeps count of what was sent,
// against a rate that the other end's reports correct.
#pragma once

#include "runtime/format/Wire.pb.h"
#include "support/Units.h"

namespace neb {

class Pacer {
public:
  /// Zero if the job states no bandwidth.
  explicit Pacer(double statedBitsPerSecond = 0);

  /// Counts anything that is sent.
  void book(size_t bytes, Seconds now);
  /// When all of that will have left.
  Seconds idleAt() const { return booked + Seconds(backlog / rate); }
  double bytesPerSecond() const { return rate; }

  void hear(const proto::Reception &report, size_t unacknowledgedBytes, Seconds now);

private:
  double rate;
  /// The more reports have come without a queue, the faster the rate grows.
  double calmReports;
  double backlog = 0; ///< In bytes, at the time `booked`.
  Seconds booked{}, nextPause{};
};

} // namespace neb
