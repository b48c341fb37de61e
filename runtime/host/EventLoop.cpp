#include "runtime/host/EventLoop.h"

namespace neb {
namespace {

std::function<void()> workThenReport(Executor::Work work, Executor::Done done,
                                     EventLoop &reportTo) {
  return [work = std::move(work), done = std::move(done), &reportTo]() mutable {
    Status status = std::exchange(work, nullptr)();
    reportTo.post([done = std::move(done), status = std::move(status)] { done(status); });
  };
}

} // namespace

void EventLoop::post(std::function<void()> event) {
  std::scoped_lock lock(mutex);
  events.push_back(std::move(event));
  wake.notify_one();
}

void EventLoop::turn(Seconds limit) {
  std::unique_lock lock(mutex);
  wake.wait_for(lock, limit, [&] { return !events.empty(); });
  auto due = std::exchange(events, {});
  lock.unlock();
  for (auto &event : due)
    event();
}

void EventLoop::submit(Work work, Done done) {
  post(workThenReport(std::move(work), std::move(done), *this));
}

Worker::Worker(EventLoop &engineLoop)
    : engineLoop(engineLoop), thread([this] {
        while (!isOver)
          ownLoop.turn(std::chrono::hours(1));
      }) {}

Worker::~Worker() {
  ownLoop.post([this] { isOver = true; });
  thread.join();
}

void Worker::submit(Work work, Done done) {
  ownLoop.post(workThenReport(std::move(work), std::move(done), engineLoop));
}

} // namespace neb
