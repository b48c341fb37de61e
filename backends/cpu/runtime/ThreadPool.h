// The one pool of compute threads. oneDNN is held to the thread that calls it (see OneDnn.h).
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace neb::cpu {

/// While it lives, this thread takes floats below 1e-38 as zero. Many processors compute with them
/// a hundred times slower, and the optimizer's moments of unused embedding rows decay into them.
class FlushDenormals {
public:
  FlushDenormals();
  FlushDenormals(const FlushDenormals &) = delete;
  FlushDenormals &operator=(const FlushDenormals &) = delete;
  ~FlushDenormals();

private:
  [[maybe_unused]] unsigned savedMode = 0;
};

/// Its own threads flush denormals.
class ThreadPool {
public:
  /// `threads` counts the caller; 0 takes every core that this process may use.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(shares.size()); }

  /// Calls `body(task, thread)` for each task below `tasks`, and waits for all of them. A task may
  /// run on any thread, so its results must not depend on which.
  template <typename Body>
  void forEach(int64_t tasks, const Body &body) {
    run(tasks, &body, [](const void *context, int64_t task, int thread) {
      (*static_cast<const Body *>(context))(task, thread);
    });
  }

private:
  using Function = void (*)(const void *context, int64_t task, int thread);

  /// The tasks that one thread starts with: the next in the low half, their end in the high half.
  /// Equal shares keep a tensor's rows in one core's cache from step to step. A thread that
  /// finishes takes tasks of the others, so nobody waits for a thread that has lost its core.
  struct alignas(64) Share {
    std::atomic<uint64_t> range = 0;
  };

  void run(int64_t tasks, const void *context, Function function);
  void takeTasks(int thread);
  void work(int thread);

  std::vector<Share> shares;
  std::vector<std::thread> workers;
  // Only a thread that holds an unfinished task reads these two.
  Function function = nullptr;
  const void *context = nullptr;
  alignas(64) std::atomic<int32_t> unfinished = 0;
  alignas(64) std::atomic<uint32_t> round = 0;
  std::atomic<bool> stopping = false;
};

} // namespace neb::cpu
