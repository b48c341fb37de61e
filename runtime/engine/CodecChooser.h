// Chooses the bits of one link's codec from how the last steps crossed it.
#pragma once

#include "support/Units.h"

#include <deque>

namespace neb {

/// One step, on the link's busier direction.
struct LinkLoad {
  uint64_t bytes = 0;
  Seconds busy{};
  Seconds compute{}; ///< Of the busiest cloud.
  size_t microBatches = 1;
};

/// It turns to a stronger codec after two slow steps or a very slow one, and to a milder one after
/// three with room to spare.
class CodecChooser {
public:
  explicit CodecChooser(int bits, int leastBits = 0) : chosen(bits), leastBits(leastBits) {}

  int bits() const { return chosen; }
  /// Takes a step that had `bits()`.
  void note(const LinkLoad &load);

private:
  /// The mildest codec with which the link would be busy for no longer than it may.
  int mildestFor(double loadPerBit) const;
  void change(int bits);

  int chosen, leastBits;
  /// Of the last steps: the time that the link was busy over the time that it may be, for each bit.
  std::deque<double> loads;
  bool wasTooSlow = false; ///< That is why it last changed.
  /// The load just after that change.
  std::optional<double> baseline;
};

} // namespace neb
