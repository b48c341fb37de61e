#include "runtime/cluster/Watchdog.h"

#include "runtime/cluster/Commands.h"
#include "runtime/log/Log.h"

#include <condition_variable>
#include <map>

namespace neb {
namespace {

constexpr std::chrono::milliseconds kBeat{200};
/// Silence is counted in beats, not read off a clock, so a job that is suspended whole lives on.
constexpr int kMostMissedBeats = 150;

} // namespace

void abandonRanks(std::string reason) {
  logError(std::move(reason));
  std::_Exit(int(ExitStatus::Failure));
}

Watchdog::Watchdog(Mpi &mpi, std::atomic<bool> &stop)
    : mpi(mpi), stop(stop), thread([this](const std::stop_token &ending) { keep(ending); }) {}

void Watchdog::keep(const std::stop_token &ending) {
  std::map<size_t, int> missedBeats;
  for (size_t rank = 0; rank < mpi.size(); ++rank)
    if ((rank == 0) != (mpi.rank() == 0))
      missedBeats[rank] = 0;

  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any alarm;
  while (!ending.stop_requested()) {
    for (auto &[rank, missed] : missedBeats) {
      ++missed;
      mpi.post(rank, kWatchTag, stop ? "stop" : "");
      while (std::optional<std::string> beat = mpi.receiveIfThere(rank, kWatchTag)) {
        missed = 0;
        if (!beat->empty())
          stop = true;
      }
      if (missed > kMostMissedBeats)
        abandonRanks(fmt::format("rank {} has been silent for {}, so the cloud ends; the same "
                                 "command resumes from the last checkpoint",
                                 rank, formatSeconds(kBeat * kMostMissedBeats)));
    }
    alarm.wait_for(lock, ending, kBeat, [] { return false; });
  }
}

} // namespace neb
