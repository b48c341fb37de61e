// Lets rank 0 and each other rank hear from one another a few times a second. A launcher ends a job
// whose rank has died, but it may be told not to, and it does not notice one that is frozen or cut
// off.
#pragma once

#include "runtime/cluster/Mpi.h"

#include <atomic>
#include <thread>

namespace neb {

/// Ends this process with a message and without a word to the others, whose launcher or watchdog
/// then ends them. The run resumes as after any crash.
[[noreturn]] void abandonRanks(std::string reason);

class Watchdog {
public:
  /// Sets `stop` in rank 0 once it is set in any rank.
  Watchdog(Mpi &mpi, std::atomic<bool> &stop);

private:
  void keep(const std::stop_token &ending);

  Mpi &mpi;
  std::atomic<bool> &stop;
  std::jthread thread;
};

} // namespace neb
