// The rules are those of runtime/engine/Scheduler.cpp and RoundPlanner.cpp. Three things are left
// out, as flows do not show them: the bytes that may wait in a stream's queue, the order between
// two data sets' stages that add to one gradient, and links that carry no tensors.
#include "passes/plan/Simulation.h"

#include "support/FlowControl.h"

#include <cmath>
#include <map>
#include <numeric>
#include <queue>
#include <utility>

namespace neb::plan {
namespace {

template <typename T>
using LeastFirst = std::priority_queue<T, std::vector<T>, std::greater<>>;

constexpr int kNone = -1;
constexpr int64_t kCopyPriority = -1;

/// An activity, with what follows from its neighbours. A copy has become a stage.
struct Node {
  int device = kNone, lane = kNone;
  double seconds = 0, latency = 0;
  int64_t priority = 0;
  bool yields = false;
  int prerequisites = 0;
  int receiver = kNone; ///< The cloud whose credit a message needs.
  int firstEdge = 0, endEdge = 0;
};

/// What all runs of a flow have in common.
struct Wiring {
  std::span<const int> successors(int node) const {
    return {edges.data() + nodes[node].firstEdge, edges.data() + nodes[node].endEdge};
  }

  std::vector<Node> nodes;
  std::vector<int> edges;
  std::vector<int> stagesOn, stagesIn; ///< Counts by device, and by cloud.
};

/// From one cloud to another.
struct Route {
  std::optional<double> latency; ///< Set if the two are neighbours.
  bool hasMessages = false;
  int lane = kNone;
};

/// A step, arranged once for any number of plays. Clouds go by their first devices' indices.
struct Model {
  explicit Model(const Step &step)
      : devices(step.devices), count(int(devices.size())), routes(size_t(count) * count) {
    for (const std::vector<const Flow *> &flows : step.microBatches) {
      for (int first = int(tasks.size()); const Flow *flow : flows)
        tasks.push_back({&wire(*flow), first});
      if (!flows.empty())
        addOwner(*flows[0]);
    }
    for (const Flow *flow : step.updates)
      tasks.push_back({&wire(*flow), kNone});
    for (int cloud = 0; cloud < count; ++cloud)
      if (std::ranges::any_of(wirings, [&](auto &entry) { return entry.second.stagesIn[cloud]; }))
        clouds.push_back(cloud);
    joinIslands();
  }

  const Route &route(int from, int to) const { return routes[from * count + to]; }

  /// Whether some cloud sends to this one, and is never answered.
  bool receivesStream(int cloud) const {
    return std::ranges::any_of(clouds, [&](int other) {
      return route(other, cloud).hasMessages && !route(cloud, other).hasMessages;
    });
  }

  struct Task {
    const Wiring *wiring;
    int firstOfDataSet; ///< Or `kNone` for an update.
  };

  const std::vector<Device> &devices;
  int count;
  std::vector<Route> routes;
  std::vector<Task> tasks; ///< Of one step.
  std::vector<int> owners; ///< By data set.
  std::vector<int> clouds; ///< Those that have stages.

private:
  void addOwner(const Flow &flow) {
    auto first =
        std::ranges::find_if(flow, [](const Activity &one) { return one.device.has_value(); });
    if (first != flow.end())
      owners.push_back(devices[*first->device].cloud);
  }

  const Wiring &wire(const Flow &flow) {
    auto [entry, isNew] = wirings.try_emplace(&flow);
    Wiring &wiring = entry->second;
    if (!isNew)
      return wiring;
    wiring.nodes.reserve(flow.size());
    for (const Activity &one : flow) {
      wiring.nodes.push_back({one.device.value_or(kNone), one.lane.value_or(kNone), one.seconds,
                              one.latency, one.priority, one.yields, int(one.needs.size())});
      for (int need : one.needs)
        ++wiring.nodes[need].endEdge;
    }
    int edges = 0;
    for (Node &node : wiring.nodes) {
      node.firstEdge = edges;
      edges += std::exchange(node.endEdge, edges);
    }
    wiring.edges.resize(edges);
    for (int index = 0; index < std::ssize(flow); ++index)
      for (int need : flow[index].needs)
        wiring.edges[wiring.nodes[need].endEdge++] = index;

    wiring.stagesOn.resize(count);
    wiring.stagesIn.resize(count);
    for (int index = 0; index < std::ssize(flow); ++index) {
      Node &node = wiring.nodes[index];
      if (!flow[index].device)
        for (int need : flow[index].needs)
          for (int successor : wiring.successors(index))
            connect(node, flow[need], flow[successor]);
      if (node.device == kNone)
        continue;
      ++wiring.stagesOn[node.device];
      ++wiring.stagesIn[devices[node.device].cloud];
      ++node.prerequisites; // Its device must admit it.
    }
    return wiring;
  }

  void connect(Node &message, const Activity &source, const Activity &target) {
    if (!source.device || !target.device)
      return;
    int from = devices[*source.device].cloud, to = devices[*target.device].cloud;
    if (from == to && message.lane != kNone) {
      message.device = *target.device;
      message.lane = kNone;
      message.seconds += message.latency;
      message.priority = kCopyPriority;
      message.yields = source.yields;
    }
    if (from == to)
      return;
    Route &there = routes[from * count + to], &back = routes[to * count + from];
    there.hasMessages = true;
    there.latency = back.latency = std::min(there.latency.value_or(INFINITY), message.latency);
    if (message.lane != kNone) {
      there.lane = message.lane;
      message.receiver = to;
    }
  }

  /// Announcements reach even the clouds that no message does, and nothing is known of their way.
  void joinIslands() {
    std::vector<int> islands(count);
    std::iota(islands.begin(), islands.end(), 0);
    for (int from : clouds)
      for (int to : clouds)
        if (route(from, to).latency)
          std::ranges::replace(islands, int{islands[from]}, int{islands[to]});
    for (int from : clouds)
      for (int to : clouds)
        if (islands[from] != islands[to])
          routes[from * count + to].latency = 0;
  }

  std::map<const Flow *, Wiring> wirings;
};

/// Plays so many steps. Tasks are numbered through all of them, as the engine's are.
class Player {
public:
  Player(const Model &model, int steps)
      : model(model), steps(steps), perStep(int(model.tasks.size())), clouds(model.count),
        firstRanks(model.count), lanes(model.routes.size()), limits(model.routes.size()) {
    for (int index = 0; const Device &device : model.devices) {
      firstRanks[index] = int(ranks.size());
      for (int replica = 0; replica < device.replicas; ++replica)
        ranks.push_back({index});
      clouds[device.cloud].window += device.replicas * device.inFlight;
      ++index;
    }
    tasks.reserve(size_t(steps) * perStep);
    for (int number = 0; number < steps * perStep; ++number) {
      const Wiring &wiring = *model.tasks[number % perStep].wiring;
      tasks.push_back({&wiring, number % perStep, int(waiting.size())});
      for (const Node &node : wiring.nodes)
        waiting.push_back(node.prerequisites);
      unfired.insert(unfired.end(), wiring.stagesOn.begin(), wiring.stagesOn.end());
      unfinished.insert(unfinished.end(), wiring.stagesIn.begin(), wiring.stagesIn.end());
    }
    for (int index : model.clouds) {
      Cloud &cloud = clouds[index];
      for (size_t data = 0; data < model.owners.size(); ++data)
        cloud.announced.push_back(data == 0 ? 0 : lead(data));
      cloud.credit.emplace(cloud.window,
                           model.receivesStream(index) ? std::optional(UINT64_MAX) : std::nullopt);
      cloud.credit->extend(0, perStep);
      for (int sender : model.clouds)
        limits[sender * model.count + index] = int(cloud.credit->limit());
    }
    play();
  }

  /// When the cloud ended each step.
  const std::vector<double> &stepEnds(int cloud) const { return clouds[cloud].stepEnds; }
  /// The most that any lane carries in a step.
  double laneSeconds() const { return std::ranges::max(lanes, {}, &Lane::used).used / steps; }
  bool hasLackedCredit() const { return lackedCredit; }

private:
  struct Task {
    const Wiring *wiring;
    int position; ///< In its step.
    int firstWaiting;
  };

  /// One activity of one task.
  struct Run {
    int task, node;
    auto operator<=>(const Run &) const = default;
  };

  /// A device of one replica.
  struct Rank {
    int device;
    int nextTask = 0; ///< It has admitted its stages of the tasks before this one.
    int alive = 0;    ///< The admitted tasks that have unfired stages here,
    int pressing = 0; ///< and those stages that do not yield.
    bool isBusy = false;
    LeastFirst<std::pair<int64_t, Run>> ready;
  };

  struct Cloud {
    int64_t window = 0;
    int oldest = 0, admitted = 0; ///< The first unfinished task, and the first that waits.
    std::vector<int> announced;   ///< By data set: how many steps it has heard of.
    std::optional<Credit> credit;
    std::vector<Run> uncredited; ///< Its stages that lack only credit.
    std::vector<double> stepEnds;
  };

  struct Lane {
    double busyUntil = 0, used = 0;
  };

  struct Event {
    enum class Kind { End, Credit, Announcement };
    /// Replicas often end together, and the older task's message then leaves first.
    bool operator>(const Event &other) const {
      return time != other.time ? time > other.time : subject > other.subject;
    }

    double time;
    Kind kind;
    int subject; ///< The task; the index of sender and receiver; that of data set and cloud.
    int detail;  ///< The node; the limit; the count of steps.
  };

  static constexpr int kFired = -1;

  const Node &nodeOf(Run run) const { return tasks[run.task].wiring->nodes[run.node]; }
  int &waitingOf(Run run) { return waiting[tasks[run.task].firstWaiting + run.node]; }
  int firstOfDataSet(int task) const { return model.tasks[tasks[task].position].firstOfDataSet; }
  bool isUpdate(int task) const { return firstOfDataSet(task) == kNone; }
  int replicasOf(int device) const { return int(model.devices[device].replicas); }

  /// The first replica stands for all in an update.
  int rankOf(int task, int device) const {
    int replicas = replicasOf(device);
    return firstRanks[device] +
           (replicas == 1 || isUpdate(task) ? 0 : tasks[task].position % replicas);
  }

  void play() {
    if (!model.owners.empty())
      announce(model.owners[0], 0, 1);
    for (int cloud : model.clouds)
      admit(cloud);
    for (dispatch(); !events.empty(); dispatch()) {
      auto [time, kind, subject, detail] = events.top();
      events.pop();
      now = time;
      if (kind == Event::Kind::End) {
        finish({subject, detail});
      } else if (kind == Event::Kind::Credit) {
        limits[subject] = std::max(limits[subject], detail);
        for (Run run : std::exchange(clouds[subject / model.count].uncredited, {}))
          enqueue(run);
      } else {
        if (int cloud = subject % model.count; announce(cloud, subject / model.count, detail))
          admit(cloud);
      }
    }
  }

  /// The first data set's owner announces a step once it has ended the one before.
  static int lead(size_t data) { return data == 0 ? 1 : int(kRoundsAhead); }

  /// A cloud passes on what is news to it, and then returns true.
  bool announce(int cloud, int data, int count) {
    int &known = clouds[cloud].announced[data];
    if (known >= std::min(count, steps))
      return false;
    known = count;
    for (int other : model.clouds)
      if (model.route(cloud, other).latency && clouds[other].announced[data] < count)
        post(cloud, other, Event::Kind::Announcement, data * model.count + other, count);
    return true;
  }

  /// Such news takes no time of a lane, but waits behind the tensors that are on it.
  void post(int from, int to, Event::Kind kind, int subject, int detail) {
    const Route &route = model.route(from, to);
    double sent = route.lane == kNone ? now : std::max(now, lanes[route.lane].busyUntil);
    events.push({sent + *route.latency, kind, subject, detail});
  }

  /// A cloud admits the tasks of an announced step in order, a window at a time, an update alone.
  void admit(int index) {
    Cloud &cloud = clouds[index];
    for (;; ++cloud.admitted) {
      while (cloud.oldest < cloud.admitted && unfinished[cloud.oldest * model.count + index] == 0)
        if (tasks[cloud.oldest++].position == perStep - 1)
          endStep(index);
      int next = cloud.admitted;
      if (next == std::ssize(tasks) ||
          std::ranges::any_of(cloud.announced,
                              [&](int known) { return known * perStep <= next; }) ||
          next - cloud.oldest >= (tasks[next].position == 0 || isUpdate(next) ? 1 : cloud.window))
        break;
    }
    for (int rank = firstRanks[index]; rank < std::ssize(ranks); ++rank)
      if (model.devices[ranks[rank].device].cloud == index)
        admitOnRank(rank);
    if (cloud.credit->extend(cloud.oldest, perStep))
      for (int sender : model.clouds)
        if (model.route(sender, index).lane != kNone)
          post(index, sender, Event::Kind::Credit, sender * model.count + index,
               int(cloud.credit->limit()));
  }

  void endStep(int index) {
    clouds[index].stepEnds.push_back(now);
    for (size_t data = 0; data < model.owners.size(); ++data)
      if (model.owners[data] == index)
        announce(index, int(data), int(clouds[index].stepEnds.size()) + lead(data));
  }

  /// A rank works on the oldest `inFlight` of its tasks that have stages left on it.
  void admitOnRank(int index) {
    Rank &rank = ranks[index];
    const Device &device = model.devices[rank.device];
    while (rank.alive < device.inFlight && rank.nextTask < clouds[device.cloud].admitted) {
      int task = rank.nextTask++;
      const Wiring &wiring = *tasks[task].wiring;
      if (wiring.stagesOn[rank.device] == 0 || rankOf(task, rank.device) != index)
        continue;
      ++rank.alive;
      for (Run run{task, 0}; run.node < std::ssize(wiring.nodes); ++run.node) {
        if (wiring.nodes[run.node].device != rank.device)
          continue;
        rank.pressing += !wiring.nodes[run.node].yields;
        if (std::optional<Run> before = predecessor(run); !before || waitingOf(*before) == kFired)
          satisfy(run);
      }
    }
  }

  /// Stages of one name fire in the order of their replica's micro-batches.
  std::optional<Run> predecessor(Run run) const {
    int device = nodeOf(run).device, replicas = replicasOf(device);
    if (isUpdate(run.task) || tasks[run.task].position - replicas < firstOfDataSet(run.task))
      return std::nullopt;
    Run before{run.task - replicas, run.node};
    bool isAlike =
        run.node < std::ssize(tasks[before.task].wiring->nodes) && nodeOf(before).device == device;
    return isAlike ? std::optional(before) : std::nullopt;
  }

  void satisfy(Run run) {
    if (--waitingOf(run) > 0)
      return;
    const Node &node = nodeOf(run);
    if (node.device != kNone)
      return enqueue(run);
    double sent = now + node.seconds;
    if (node.lane != kNone) {
      Lane &lane = lanes[node.lane];
      sent = lane.busyUntil = std::max(lane.busyUntil, now) + node.seconds;
      lane.used += node.seconds;
    }
    events.push({sent + node.latency, Event::Kind::End, run.task, run.node});
  }

  void enqueue(Run run) {
    const Wiring &wiring = *tasks[run.task].wiring;
    const Node &node = wiring.nodes[run.node];
    int cloud = model.devices[node.device].cloud;
    for (int successor : wiring.successors(run.node)) {
      int receiver = wiring.nodes[successor].receiver;
      if (receiver != kNone && run.task >= limits[cloud * model.count + receiver]) {
        lackedCredit = true;
        return clouds[cloud].uncredited.push_back(run);
      }
    }
    int rank = rankOf(run.task, node.device);
    ranks[rank].ready.emplace(node.priority, run);
    stirred.push_back(rank);
  }

  void finish(Run run) {
    for (int successor : tasks[run.task].wiring->successors(run.node))
      satisfy({run.task, successor});
    int device = nodeOf(run).device;
    if (device == kNone)
      return;
    int rank = rankOf(run.task, device), cloud = model.devices[device].cloud;
    ranks[rank].isBusy = false;
    stirred.push_back(rank);
    if (--unfinished[run.task * model.count + cloud] == 0)
      admit(cloud);
  }

  /// A free rank takes the most urgent of its ready stages, and of those the oldest.
  void dispatch() {
    while (!stirred.empty()) {
      int index = stirred.back();
      stirred.pop_back();
      Rank &rank = ranks[index];
      if (rank.isBusy || rank.ready.empty())
        continue;
      Run run = rank.ready.top().second;
      const Node &node = nodeOf(run);
      if (node.yields && rank.pressing > 0)
        continue;
      rank.ready.pop();
      rank.isBusy = true;
      rank.pressing -= !node.yields;
      waitingOf(run) = kFired;
      events.push({now + node.seconds, Event::Kind::End, run.task, run.node});
      if (Run after{run.task + replicasOf(rank.device), run.node};
          after.task < rank.nextTask && run.node < std::ssize(tasks[after.task].wiring->nodes) &&
          nodeOf(after).device == rank.device && predecessor(after))
        satisfy(after);
      if (--unfired[run.task * model.count + rank.device] == 0) {
        --rank.alive;
        admitOnRank(index);
      }
    }
  }

  const Model &model;
  int steps, perStep;
  std::vector<Task> tasks;
  std::vector<int> waiting;    ///< For each task's nodes: the prerequisites left, or `kFired`.
  std::vector<int> unfired;    ///< Counts of stages, by task and device,
  std::vector<int> unfinished; ///< and by task and cloud.
  std::vector<Cloud> clouds;
  std::vector<Rank> ranks;
  std::vector<int> firstRanks; ///< By device.
  std::vector<Lane> lanes;
  std::vector<int> limits; ///< By route: the credit that its sender knows of.

  double now = 0;
  LeastFirst<Event> events;
  std::vector<int> stirred; ///< The ranks that may have something to start.
  bool lackedCredit = false;
};

/// Credit comes in portions, so steps may differ. Pairing all ends evens that out.
double meanPeriod(std::span<const double> ends) {
  auto half = std::ssize(ends) / 2;
  double later = std::reduce(ends.end() - half, ends.end());
  return (later - std::reduce(ends.end() - 2 * half, ends.end() - half)) / double(half * half);
}

} // namespace

size_t Step::size() const {
  size_t activities = 0;
  for (const std::vector<const Flow *> &flows : microBatches)
    for (const Flow *flow : flows)
      activities += flow->size();
  for (const Flow *flow : updates)
    activities += flow->size();
  return activities;
}

double simulate(const Step &step) {
  Model model(step);
  if (model.clouds.empty())
    return 0;
  // A cloud starts a step while others still end the one before, so the first is not typical.
  Player brief(model, 2);
  double slowest = brief.laneSeconds(), fastest = INFINITY, roundTrip = 0;
  bool hasStream = false;
  for (int cloud : model.clouds) {
    const std::vector<double> &ends = brief.stepEnds(cloud);
    if (ends.size() < 2)
      return INFINITY;
    slowest = std::max(slowest, ends[1] - ends[0]);
    fastest = std::min(fastest, ends[1] - ends[0]);
    hasStream |= model.receivesStream(cloud);
    for (int other : model.clouds)
      roundTrip = std::max(roundTrip, 2 * model.route(cloud, other).latency.value_or(0));
  }
  // The second is, if all clouds took as long for it. A lone stream's ends need not, as its queue
  // holds several steps; the slowest then sets the pace, unless a round trip outlasts a step.
  bool isTypical =
      hasStream ? model.owners.size() == 1 && roundTrip < slowest : fastest > 0.99 * slowest;
  if (isTypical && !brief.hasLackedCredit())
    return slowest;

  // Where credit sets the pace: long enough to fill a stream's queue, and then for many portions.
  bool isPacedByCredit = hasStream || brief.hasLackedCredit();
  int steps =
      isPacedByCredit ? std::clamp(2048 / int(model.tasks.size()), hasStream ? 24 : 4, 64) : 8;
  Player lengthy(model, steps);
  slowest = lengthy.laneSeconds();
  for (int cloud : model.clouds)
    slowest = std::max(slowest, meanPeriod(std::span(lengthy.stepEnds(cloud)).subspan(steps / 3)));
  return slowest;
}

std::vector<int64_t> apportion(std::span<const double> shares, int64_t count) {
  std::vector<int64_t> counts;
  double covered = 0;
  int64_t given = 0;
  for (double share : shares) {
    covered += share;
    counts.push_back(std::llround(covered * double(count)) - given);
    given += counts.back();
  }
  return counts;
}

} // namespace neb::plan
