#include "runtime/net/ArrivalGauge.h"

#include <algorithm>

namespace neb {

void ArrivalGauge::resume(Seconds now) {
  least.fill(Seconds(INFINITY));
  lastArrival = now;
}

Seconds ArrivalGauge::leastJourney(Seconds journey, Seconds now) {
  constexpr Seconds kPeriod{5};
  if (now - periodStart > kPeriod) {
    least = {least[1], Seconds(INFINITY)};
    periodStart = now;
  }
  least[1] = std::min(least[1], journey);
  return std::min(least[0], least[1]);
}

void ArrivalGauge::note(const proto::Frame &frame, size_t bytes, Seconds now) {
  Seconds sent = std::chrono::microseconds(frame.sent_micros());
  Seconds due = std::min(now, sent + leastJourney(now - sent, now));
  if (frame.sequence() == 0)
    return;
  Seconds start = std::max(due, std::exchange(lastArrival, now));
  reception.set_bytes(reception.bytes() + bytes);
  reception.set_busy_seconds(reception.busy_seconds() + float((now - start).count()));
  if (!frame.is_mirror()) {
    ofSteps.bytes += bytes;
    ofSteps.busy += now - start;
  } else if (frame.has_part() || frame.envelope().has_piece()) {
    auto queued = float((start - due).count());
    reception.set_queue_seconds(hasMirrorArrived() ? std::min(queued, reception.queue_seconds())
                                                   : queued);
  }
}

} // namespace neb
