// Slows one direction of a link inside the process, so that it needs no root.
#pragma once

#include "support/Units.h"

#include <algorithm>
#include <cstddef>

namespace neb {

/// Bytes leave one after another at the bandwidth, and then travel for half the round trip. The
/// schedule is kept in its own terms, so a late timer delays one write and not all that follow.
class Shaper {
public:
  /// Zero stands for no limit and for no delay.
  explicit Shaper(double bitsPerSecond = 0, Seconds roundTrip = {})
      : bytesPerSecond(bitsPerSecond / 8), delay(roundTrip / 2) {}

  struct Passage {
    Seconds start, end; ///< While the bytes occupy the link.
    Seconds arrival;
  };

  Passage book(Seconds ready, size_t bytes) {
    Seconds start = std::max(ready, busyUntil);
    busyUntil = start + Seconds(bytesPerSecond > 0 ? double(bytes) / bytesPerSecond : 0);
    return {start, busyUntil, busyUntil + delay};
  }

  /// A long message goes in pieces, so that the other end sees progress.
  size_t pieceBytes() const {
    constexpr double kMost = 256 << 10;
    return size_t(bytesPerSecond > 0 ? std::clamp(bytesPerSecond / 10, 64.0, kMost) : kMost);
  }

  void setBandwidth(double bitsPerSecond) { bytesPerSecond = bitsPerSecond / 8; }
  Seconds roundTrip() const { return 2 * delay; }

private:
  double bytesPerSecond;
  Seconds delay;
  Seconds busyUntil{};
};

} // namespace neb
