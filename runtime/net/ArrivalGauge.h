// Measures a link by the frames that arrive over it, and sends nothing to do so.
//
// Each frame says when it was sent. The two clocks differ, but the least difference between sending
// and arrival is that of a small frame on an empty link. Any other frame has had the link from
// then, or from the arrival before it, until its own.
#pragma once

#include "runtime/engine/Host.h"

#include <array>
#include <cmath>

namespace neb {

class ArrivalGauge {
public:
  void note(const proto::Frame &frame, size_t bytes, Seconds now);
  /// A new connection stands. The time without one was not the link's work.
  void resume(Seconds now);

  /// Of all frames but a mirror's.
  Arrivals total() const { return ofSteps; }
  /// Of all frames since the last call.
  proto::Reception takeReception() { return std::exchange(reception, {}); }
  bool hasMirrorArrived() const { return reception.has_queue_seconds(); }

private:
  Seconds leastJourney(Seconds journey, Seconds now);

  /// In the period before this one, and in this one. Older ones are forgotten, as clocks drift.
  std::array<Seconds, 2> least{Seconds(INFINITY), Seconds(INFINITY)};
  Seconds periodStart{}, lastArrival{};
  Arrivals ofSteps;
  proto::Reception reception;
};

} // namespace neb
