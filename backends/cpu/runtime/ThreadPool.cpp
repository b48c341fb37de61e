#include "backends/cpu/runtime/ThreadPool.h"

#include "support/Cores.h"

#if defined(__x86_64__)
#include <pmmintrin.h>
#endif

#include <algorithm>
#include <chrono>

namespace neb::cpu {

#if defined(__x86_64__)
FlushDenormals::FlushDenormals() : savedMode(_mm_getcsr()) {
  _mm_setcsr(savedMode | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
}
FlushDenormals::~FlushDenormals() { _mm_setcsr(savedMode); }
static void relax() { _mm_pause(); }
#else
// Arm computes with denormals at full speed.
FlushDenormals::FlushDenormals() = default;
FlushDenormals::~FlushDenormals() = default;
static void relax() { __asm__ volatile("yield"); }
#endif

/// Waking a thread costs more than many steps take, so threads poll this long before they sleep.
/// They do not yield, which on a busy machine would give away a whole time slice.
constexpr std::chrono::microseconds kPollTime{100};

template <typename T>
static void awaitChange(const std::atomic<T> &value, T old) {
  auto deadline = std::chrono::steady_clock::now() + kPollTime;
  while (value == old && std::chrono::steady_clock::now() < deadline)
    relax();
  value.wait(old);
}

ThreadPool::ThreadPool(int threads) : shares(threads > 0 ? threads : usableCores()) {
  for (int thread = 1; thread < size(); ++thread)
    workers.emplace_back([this, thread] { work(thread); });
}

ThreadPool::~ThreadPool() {
  stopping = true;
  ++round;
  round.notify_all();
  for (std::thread &worker : workers)
    worker.join();
}

void ThreadPool::run(int64_t tasks, const void *taskContext, Function taskFunction) {
  if (tasks <= 1 || size() == 1) {
    for (int64_t task = 0; task < tasks; ++task)
      taskFunction(taskContext, task, 0);
    return;
  }
  function = taskFunction;
  context = taskContext;
  unfinished = static_cast<int32_t>(tasks);
  for (int thread = 0; thread < size(); ++thread) {
    uint64_t begin = tasks * thread / size(), end = tasks * (thread + 1) / size();
    shares[thread].range = end << 32 | begin;
  }
  ++round;
  round.notify_all();
  takeTasks(0);
  while (int32_t left = unfinished)
    awaitChange(unfinished, left);
}

void ThreadPool::takeTasks(int thread) {
  int32_t finished = 0;
  for (int distance = 0; distance < size(); ++distance) {
    std::atomic<uint64_t> &range = shares[(thread + distance) % size()].range;
    for (uint64_t seen = range; static_cast<uint32_t>(seen) < seen >> 32;) {
      if (!range.compare_exchange_weak(seen, seen + 1))
        continue;
      function(context, static_cast<uint32_t>(seen), thread);
      ++finished;
      seen = range;
    }
  }
  if (finished > 0 && unfinished.fetch_sub(finished) == finished)
    unfinished.notify_one();
}

void ThreadPool::work(int thread) {
  FlushDenormals flush;
  for (uint32_t seen = 0;;) {
    awaitChange(round, seen);
    seen = round;
    if (stopping)
      return;
    takeTasks(thread);
  }
}

} // namespace neb::cpu
