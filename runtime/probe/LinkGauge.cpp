#include "runtime/probe/LinkGauge.h"

#include <algorithm>

namespace neb {
namespace {

constexpr int kLeastPings = 3, kMostPings = 20;
constexpr size_t kLeastBytesInRequest = 1024;
/// What a session keeps until it is acknowledged, and so a bound on memory.
constexpr double kMostWindowBytes = 256 << 20;

} // namespace

Seconds LinkGauge::loadTime() const {
  // TCP doubles its pace with each round trip, and the first half must see it reach the link's.
  return std::max(duration, Seconds(std::min(32 * found.rtt_seconds(), 20.0)));
}

bool LinkGauge::wantsMore(Seconds now) const {
  Seconds spent = now - flow.start.value_or(now);
  if (phase == Phase::Ping)
    return flow.replies < (spent < duration / 2 ? kMostPings : kLeastPings);
  bool hasRoom = spent < loadTime() && flow.sentBytes < mostBytes;
  return hasRoom || !flow.settled || flow.sentBytes == flow.settled->bytes;
}

double LinkGauge::windowBytes() const {
  // Twice what the link holds keeps it full, and the slack does so while a busy machine keeps
  // either process waiting. A shaper's first burst is far faster than the link, so the window also
  // no more than doubles.
  constexpr double kSlackSeconds = 0.1;
  double wanted = 2 * flow.bytesPerSecond * (found.rtt_seconds() + kSlackSeconds);
  return 4 * kLeastBytesInRequest + std::min({wanted, flow.deliveredBytes, kMostWindowBytes});
}

std::optional<proto::Probe::Request> LinkGauge::nextRequest(Seconds now) {
  bool hasRoom = phase == Phase::Ping ? flow.underWay.empty()
                                      : flow.sentBytes - flow.deliveredBytes < windowBytes();
  if (isDone() || !hasRoom || !wantsMore(now))
    return std::nullopt;
  size_t bytes = std::clamp(size_t(windowBytes() / 16), kLeastBytesInRequest, kMostBytesInRequest);
  proto::Probe::Request request;
  if (phase == Phase::There)
    request.mutable_filler()->resize(bytes);
  else if (phase == Phase::Back)
    request.set_reply_bytes(bytes);
  flow.start = flow.start.value_or(now);
  flow.sentBytes += double(bytes);
  flow.underWay.emplace_back(bytes, Mark{now, flow.deliveredBytes});
  return request;
}

void LinkGauge::onReply(Seconds now) {
  if (flow.underWay.empty())
    return;
  auto [bytes, left] = flow.underWay.front();
  flow.underWay.pop_front();
  flow.deliveredBytes += double(bytes);
  auto rateSince = [&](Mark mark) {
    return (flow.deliveredBytes - mark.bytes) / std::max((now - mark.time).count(), 1e-9);
  };
  flow.bytesPerSecond = rateSince(left);
  double journey = (now - left.time).count();
  if (phase == Phase::Ping && (flow.replies == 0 || journey < found.rtt_seconds()))
    found.set_rtt_seconds(journey);
  ++flow.replies;
  if (!flow.settled &&
      (now - *flow.start >= loadTime() / 2 || flow.deliveredBytes >= mostBytes / 2))
    flow.settled = {now, flow.deliveredBytes};
  if (!flow.underWay.empty() || wantsMore(now))
    return;

  if (phase == Phase::There)
    found.set_bits_per_second_there(8 * rateSince(*flow.settled));
  else if (phase == Phase::Back)
    found.set_bits_per_second_back(8 * rateSince(*flow.settled));
  phase = Phase(int(phase) + 1);
  flow = {};
}

} // namespace neb
