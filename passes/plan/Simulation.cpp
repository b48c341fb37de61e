#include "passes/plan/Simulation.h"

#include <cmath>
#include <queue>

using namespace mlir;

namespace neb::plan {
namespace {

constexpr int kNone = -1;

template <typename T>
using LeastFirst = std::priority_queue<T, std::vector<T>, std::greater<>>;

/// An activity in one micro-batch or, without one, a point at which others meet.
struct Task {
  const Activity *activity = nullptr;
  int resource = kNone;
  SmallVector<int, 4> successors;
  int waitingFor = 0;
  double readyAt = 0;
};

class Simulation {
public:
  Simulation(const Step &step, const Topology &topology) : step(step) {
    tasks.reserve(2 * (step.size() + (step.microBatches.size() + 3) * topology.clouds.size()));
    for (CloudOp cloud : topology.clouds) {
      clouds.push_back(
          {.replicas = cloud.getReplicas(), .firstResource = resourceCount, .stepStart = meet()});
      resourceCount += cloud.getReplicas();
    }
  }

  /// Returns the point at which the step has ended in every cloud.
  int addStep() {
    for (Cloud &cloud : clouds)
      cloud.onlyYieldersLeft = meet();
    for (const Flow *flow : step.microBatches)
      addFlow(*flow, /*isUpdate=*/false);
    addFlow(*step.update, /*isUpdate=*/true);
    int end = meet();
    for (Cloud &cloud : clouds) {
      cloud.stepStart = cloud.flowEnds.back();
      cloud.flowEnds.clear();
      order(cloud.stepStart, end);
    }
    return end;
  }

  /// A free resource takes the most urgent of its ready tasks, and of those the oldest.
  void play() {
    // At equal times, tasks arrive before a resource chooses.
    enum Kind { Arrival, Choice };
    LeastFirst<std::tuple<double, Kind, int>> events;
    std::vector<LeastFirst<std::pair<int64_t, int>>> queues(resourceCount);
    std::vector<bool> willChoose(resourceCount);
    auto finish = [&](const Task &task, double time) {
      for (int id : task.successors) {
        tasks[id].readyAt = std::max(tasks[id].readyAt, time);
        if (--tasks[id].waitingFor == 0)
          events.emplace(tasks[id].readyAt, Arrival, id);
      }
    };
    for (auto [id, task] : llvm::enumerate(tasks))
      if (task.waitingFor == 0)
        events.emplace(0, Arrival, id);
    while (!events.empty()) {
      auto [now, kind, id] = events.top();
      events.pop();
      if (kind == Choice && queues[id].empty()) {
        willChoose[id] = false;
      } else if (kind == Choice) {
        const Task &task = tasks[queues[id].top().second];
        queues[id].pop();
        events.emplace(now + task.activity->seconds, Choice, id);
        finish(task, now + task.activity->seconds + task.activity->latency);
      } else if (const Task &task = tasks[id]; task.resource == kNone) {
        finish(task, now + (task.activity ? task.activity->seconds + task.activity->latency : 0));
      } else {
        queues[task.resource].emplace(task.activity->priority, id);
        if (!willChoose[task.resource])
          events.emplace(now, Choice, task.resource);
        willChoose[task.resource] = true;
      }
    }
  }

  double timeOf(int task) const { return tasks[task].readyAt; }

private:
  struct Cloud {
    int64_t replicas = 1;
    int firstResource = 0;
    int stepStart = 0, onlyYieldersLeft = 0;
    /// For each flow of this step so far, when it and all before it have ended here.
    std::vector<int> flowEnds;
  };

  int meet() {
    tasks.emplace_back();
    return static_cast<int>(tasks.size()) - 1;
  }

  void order(int before, int after) {
    tasks[before].successors.push_back(after);
    ++tasks[after].waitingFor;
  }

  void admit(int id, const Activity &stage, bool isUpdate) {
    const Cloud &cloud = clouds[*stage.cloud];
    int64_t number = std::ssize(cloud.flowEnds) - 1;
    int64_t window = isUpdate ? 1 : step.inFlight[*stage.cloud] * cloud.replicas;
    tasks[id].resource = cloud.firstResource + (isUpdate ? 0 : number % cloud.replicas);
    order(number >= window ? cloud.flowEnds[number - window] : cloud.stepStart, id);
    order(id, cloud.flowEnds.back());
    if (isUpdate || window < std::ssize(step.microBatches))
      return;
    stage.yields ? order(cloud.onlyYieldersLeft, id) : order(id, cloud.onlyYieldersLeft);
  }

  void addFlow(const Flow &flow, bool isUpdate) {
    for (Cloud &cloud : clouds) {
      int end = meet();
      order(cloud.flowEnds.empty() ? cloud.stepStart : cloud.flowEnds.back(), end);
      cloud.flowEnds.push_back(end);
    }
    int first = tasks.size();
    for (const Activity &activity : flow) {
      int id = meet();
      tasks[id].activity = &activity;
      for (int need : activity.needs)
        order(first + need, id);
      if (activity.cloud)
        admit(id, activity, isUpdate);
      if (!activity.lane)
        continue;
      auto [lane, isNew] = laneResources.try_emplace(*activity.lane, resourceCount);
      resourceCount += isNew;
      tasks[id].resource = lane->second;
    }
  }

  const Step &step;
  std::vector<Cloud> clouds;
  DenseMap<int, int> laneResources;
  int resourceCount = 0;
  std::vector<Task> tasks;
};

} // namespace

size_t Step::size() const {
  size_t activities = update->size();
  for (const Flow *flow : microBatches)
    activities += flow->size();
  return activities;
}

double simulate(const Step &step, const Topology &topology) {
  // A cloud starts a step while others still end the one before, so the second step is typical.
  Simulation simulation(step, topology);
  int first = simulation.addStep();
  int second = simulation.addStep();
  simulation.play();
  return simulation.timeOf(second) - simulation.timeOf(first);
}

SmallVector<int64_t> apportion(ArrayRef<double> shares, int64_t count) {
  SmallVector<int64_t> counts;
  double covered = 0;
  int64_t given = 0;
  for (double share : shares) {
    covered += share;
    counts.push_back(std::llround(covered * count) - given);
    given += counts.back();
  }
  return counts;
}

} // namespace neb::plan
