// The threads of a real process: the engine's own, which also runs stages, and helpers that report
// to it.
#pragma once

#include "runtime/engine/Host.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

namespace neb {

class SteadyClock : public Clock {
public:
  Seconds now() const override { return std::chrono::steady_clock::now().time_since_epoch(); }
};

/// As an executor it runs work on the thread that turns it. The engine has nothing to decide while
/// a stage runs, so this spares each stage two hand-overs between threads.
class EventLoop : public Executor {
public:
  /// Any thread may post.
  void post(std::function<void()> event);

  /// Waits up to `limit` for an event, and handles all that have been posted by then.
  void turn(Seconds limit);

  void submit(Work work, Done done) override;

private:
  std::mutex mutex;
  std::condition_variable wake;
  std::deque<std::function<void()>> events;
};

/// Runs work on a thread of its own.
class Worker : public Executor {
public:
  explicit Worker(EventLoop &engineLoop);
  ~Worker() override;

  void submit(Work work, Done done) override;

private:
  EventLoop &engineLoop;
  EventLoop ownLoop;
  bool isOver = false;
  std::thread thread;
};

} // namespace neb
