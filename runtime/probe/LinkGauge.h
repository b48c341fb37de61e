// Measures one link from one end. The other end only answers each request, in order, with as many
// bytes as it asks for. It does no I/O, so tests run it in virtual time.
#pragma once

#include "runtime/format/Wire.pb.h"
#include "support/Units.h"

#include <deque>
#include <optional>

namespace neb {

class LinkGauge {
public:
  static constexpr size_t kMostBytesInRequest = 256 << 10;

  /// Each direction is loaded for `duration`, or for longer if the round trip needs that, but with
  /// not much more than `mostBytes`. Too few for a fast, long link make it seem slower than it is.
  LinkGauge(Seconds duration, double mostBytes) : duration(duration), mostBytes(mostBytes) {}

  /// A request to send now, if there is room for one.
  std::optional<proto::Probe::Request> nextRequest(Seconds now);
  void onReply(Seconds now);

  bool isDone() const { return phase == Phase::Done; }
  const proto::Probe::LinkFinding &finding() const { return found; }

private:
  enum class Phase { Ping, There, Back, Done };

  /// How many bytes had been delivered by some time.
  struct Mark {
    Seconds time{};
    double bytes = 0;
  };

  /// The state of one phase.
  struct Flow {
    std::optional<Seconds> start;
    std::deque<std::pair<size_t, Mark>> underWay; ///< Each request's size, and when it left.
    double sentBytes = 0, deliveredBytes = 0;
    double bytesPerSecond = 0;   ///< Over the last request's journey.
    std::optional<Mark> settled; ///< The first reply of the second half.
    int replies = 0;
  };

  Seconds loadTime() const;
  bool wantsMore(Seconds now) const;
  double windowBytes() const;

  Seconds duration;
  double mostBytes;
  Phase phase = Phase::Ping;
  Flow flow;
  proto::Probe::LinkFinding found;
};

} // namespace neb
