#include "runtime/engine/CodecChooser.h"

#include "support/Codec.h"

#include <algorithm>
#include <utility>

namespace neb {
namespace {

constexpr size_t kSlowSteps = 2, kSpareSteps = 3;
/// A busy machine can make a fast link seem this slow, in a step that sends this little.
constexpr Seconds kLeastBusy{0.05};
constexpr uint64_t kLeastBytes = 32 << 10;
/// One step is proof enough if the link took so long, and so many times the computing.
constexpr Seconds kGrossBusy{2};
constexpr double kGrossFactor = 4;
/// A milder codec must leave this much room.
constexpr double kMargin = 1.5;
/// A link that lets short bursts through at once seems faster under a strong codec than it is. So
/// it must seem twice as fast as when that was chosen, or else leave this much room.
constexpr double kWideMargin = 4;

/// A step waits for the first micro-batch's way out and the last one's way back. The others cross
/// while the clouds compute, if the link is not nearly full.
Seconds allowedBusyTime(const LinkLoad &load) {
  return std::max(kLeastBusy, load.compute * std::min(0.4, double(load.microBatches) / 64));
}

} // namespace

int CodecChooser::mildestFor(double loadPerBit) const {
  return *std::find_if(kAdaptiveBits.begin(), kAdaptiveBits.end() - 1,
                       [&](int bits) { return bits * loadPerBit <= 1 || bits <= leastBits; });
}

void CodecChooser::note(const LinkLoad &load) {
  bool isNegligible = chosen == kAdaptiveBits[0] && load.bytes < kLeastBytes;
  loads.push_back(isNegligible ? 0 : load.busy / allowedBusyTime(load) / chosen);
  if (loads.size() > kSpareSteps)
    loads.pop_front();
  if (int bits = mildestFor(loads.back());
      bits < chosen && load.busy > std::max(kGrossBusy, kGrossFactor * load.compute))
    return change(bits);
  if (loads.size() < kSlowSteps)
    return;
  if (int bits = mildestFor(*std::min_element(loads.end() - kSlowSteps, loads.end()));
      bits < chosen)
    return change(bits);
  if (loads.size() < kSpareSteps)
    return;
  double most = std::ranges::max(loads);
  if (wasTooSlow && !baseline)
    baseline = most;
  double margin = baseline && most > *baseline / 2 ? kWideMargin : kMargin;
  if (int bits = mildestFor(margin * most); bits > chosen)
    change(bits);
}

void CodecChooser::change(int bits) {
  wasTooSlow = bits < chosen;
  chosen = bits;
  loads.clear();
  baseline.reset();
}

} // namespace neb
