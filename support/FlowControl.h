// How far one cloud may get ahead of another. The engine keeps to these rules, and the planner's
// simulation plays them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace neb {

/// The owners of further data sets announce this many rounds ahead, so that no step waits for the
/// link. It also bounds how far such a cloud can lag, and so how long a pause takes.
constexpr size_t kRoundsAhead = 4;

/// An evaluation goes in rounds, so that a stop need not wait for its end. The pipeline drains
/// between rounds, which so many batches make up for.
constexpr int64_t kBatchesPerRound = 64;

/// A cloud that only sends may be so many steps ahead, if what waits stays within these bytes.
constexpr size_t kStreamSteps = 3;
constexpr size_t kStreamBytes = size_t{256} << 20;

/// A receiver's limit on the tasks that others may send it tensors for.
class Credit {
public:
  /// `inFlight` is over all ranks. `streamCapacity` is set if some cloud sends and is never
  /// answered, and is the most tasks whose tensors may wait.
  Credit(uint64_t inFlight, std::optional<uint64_t> streamCapacity)
      : inFlight(inFlight), streamCapacity(streamCapacity) {}

  /// Senders keep to the tasks below this one.
  uint64_t limit() const { return granted; }

  /// Moves the limit on, if that is worth a message. `oldest` is the first unfinished task.
  bool extend(uint64_t oldest, uint64_t tasksInStep) {
    // Senders always know of half of this room or more, which hides a round trip of 16 tasks. What
    // waits for admission is small beside a task's saved activations.
    uint64_t room = std::max<uint64_t>(4 * inFlight, 32), portion = room / 2;
    if (streamCapacity) {
      // Only credit paces such a sender, so it comes in small portions.
      room = std::max(room, std::min<uint64_t>(kStreamSteps * tasksInStep, *streamCapacity));
      portion = room / 8;
    }
    if (granted + portion >= oldest + room)
      return false;
    granted = oldest + room;
    return true;
  }

private:
  uint64_t inFlight;
  std::optional<uint64_t> streamCapacity;
  uint64_t granted = 0;
};

} // namespace neb
