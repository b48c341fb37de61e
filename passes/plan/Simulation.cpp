#include "passes/plan/Simulation.h"

#include <cmath>
#include <queue>

using namespace mlir;

namespace neb::plan {
namespace {

template <typename T>
using LeastFirst = std::priority_queue<T, std::vector<T>, std::greater<>>;

/// What all runs of a flow have in common.
struct Wiring {
  Wiring(const Flow &flow, size_t clouds) : successors(flow.size()), stages(clouds) {
    for (auto [index, activity] : llvm::enumerate(flow)) {
      for (int need : activity.needs)
        successors[need].push_back(index);
      if (activity.cloud)
        stages[*activity.cloud].push_back(index);
      // A stage also waits to be admitted.
      prerequisites.push_back(activity.needs.size() + activity.cloud.has_value());
    }
  }

  std::vector<SmallVector<int, 4>> successors;
  std::vector<SmallVector<int, 4>> stages; ///< By cloud.
  std::vector<int> prerequisites;
};

/// One run of a flow, as the runtime's scheduler calls it.
struct Task {
  const Flow *flow;
  const Wiring *wiring;
  int64_t microBatch;          ///< Its number in its step, or -1 for an update.
  std::vector<int> waiting;    ///< By activity.
  std::vector<int> stagesLeft; ///< By cloud.
};

/// A task's number, and one of its activities.
using Job = std::pair<int, int>;

/// A replica of a cloud, or a lane.
struct Resource {
  LeastFirst<std::pair<int64_t, Job>> ready;
  bool isBusy = false;
};

struct Cloud {
  int64_t replicas = 1, window = 1;
  int firstResource = 0;
  /// It has admitted the tasks before `admitted`, and finished those before `oldest`.
  int oldest = 0, admitted = 0;
  /// Of its admitted stages, those that do not yield and have not run.
  int pressing = 0;
};

class Simulation {
public:
  Simulation(const Step &step, const Topology &topology, int steps)
      : lanes(topology.clouds.size() * topology.clouds.size()), stepEnds(steps),
        tasksPerStep(step.microBatches.size() + 1) {
    for (auto [op, inFlight] : llvm::zip(topology.clouds, step.inFlight)) {
      int64_t replicas = CloudOp(op).getReplicas();
      clouds.push_back({replicas, replicas * inFlight, static_cast<int>(resources.size())});
      resources.resize(resources.size() + replicas);
    }
    for (int index = 0; index < steps; ++index) {
      for (auto [number, flow] : llvm::enumerate(step.microBatches))
        addTask(*flow, number);
      addTask(*step.update, -1);
    }
  }

  /// Returns the time at which each step has ended in every cloud.
  std::vector<double> play() {
    for (int cloud : llvm::seq<int>(clouds.size()))
      admit(cloud);
    for (dispatch(); !events.empty(); dispatch()) {
      Event event = events.top();
      events.pop();
      now = event.time;
      if (event.frees) {
        resources[*event.frees].isBusy = false;
        stirred.push_back(*event.frees);
      }
      if (event.delivers)
        finish(*event.delivers);
    }
    return stepEnds;
  }

private:
  struct Event {
    double time;
    std::optional<int> frees;
    std::optional<Job> delivers;

    bool operator>(const Event &other) const { return time > other.time; }
  };

  const Activity &activityOf(Job job) const { return (*tasks[job.first].flow)[job.second]; }

  void addTask(const Flow &flow, int64_t microBatch) {
    const Wiring &wiring = wirings.try_emplace(&flow, flow, clouds.size()).first->second;
    Task &task = tasks.emplace_back(Task{&flow, &wiring, microBatch, wiring.prerequisites});
    for (const auto &stages : wiring.stages)
      task.stagesLeft.push_back(stages.size());
  }

  /// A cloud admits tasks in order, a window at a time, and an update alone.
  void admit(int index) {
    for (Cloud &cloud = clouds[index]; cloud.admitted < std::ssize(tasks); ++cloud.admitted) {
      while (cloud.oldest < cloud.admitted && tasks[cloud.oldest].stagesLeft[index] == 0)
        ++cloud.oldest;
      const Task &next = tasks[cloud.admitted];
      if (cloud.admitted - cloud.oldest >= (next.microBatch <= 0 ? 1 : cloud.window))
        return;
      for (int stage : next.wiring->stages[index]) {
        cloud.pressing += !(*next.flow)[stage].yields;
        satisfy({cloud.admitted, stage});
      }
    }
  }

  void satisfy(Job job) {
    Task &task = tasks[job.first];
    if (--task.waiting[job.second] > 0)
      return;
    const Activity &activity = activityOf(job);
    if (!activity.cloud && !activity.lane)
      return events.push({now + activity.seconds + activity.latency, {}, job});
    if (activity.lane && !lanes[*activity.lane]) {
      lanes[*activity.lane] = resources.size();
      resources.emplace_back();
    }
    int resource = activity.lane ? *lanes[*activity.lane]
                                 : clouds[*activity.cloud].firstResource +
                                       std::max<int64_t>(0, task.microBatch) %
                                           clouds[*activity.cloud].replicas;
    resources[resource].ready.emplace(activity.priority, job);
    stirred.push_back(resource);
  }

  void finish(Job job) {
    Task &task = tasks[job.first];
    for (int successor : task.wiring->successors[job.second])
      satisfy({job.first, successor});
    stepEnds[job.first / tasksPerStep] = now;
    const Activity &activity = activityOf(job);
    if (!activity.cloud)
      return;
    Cloud &cloud = clouds[*activity.cloud];
    if (!activity.yields && --cloud.pressing == 0)
      llvm::append_range(stirred,
                         llvm::seq<int>(cloud.firstResource, cloud.firstResource + cloud.replicas));
    if (--task.stagesLeft[*activity.cloud] == 0)
      admit(*activity.cloud);
  }

  /// A free resource takes the most urgent of its ready activities, and of those the oldest.
  void dispatch() {
    for (int index : stirred) {
      Resource &resource = resources[index];
      if (resource.isBusy || resource.ready.empty())
        continue;
      Job job = resource.ready.top().second;
      const Activity &activity = activityOf(job);
      if (activity.yields && clouds[*activity.cloud].pressing > 0)
        continue;
      resource.ready.pop();
      resource.isBusy = true;
      double end = now + activity.seconds;
      if (activity.latency > 0)
        events.push({end + activity.latency, {}, job});
      events.push({end, index, activity.latency > 0 ? std::nullopt : std::optional(job)});
    }
    stirred.clear();
  }

  std::vector<Cloud> clouds;
  std::vector<Resource> resources;
  std::vector<std::optional<int>> lanes;
  std::map<const Flow *, Wiring> wirings;
  std::vector<Task> tasks;

  double now = 0;
  LeastFirst<Event> events;
  /// The resources that may have something to start.
  SmallVector<int> stirred;
  std::vector<double> stepEnds;
  size_t tasksPerStep;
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
  std::vector<double> ends = Simulation(step, topology, 2).play();
  return ends[1] - ends[0];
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
