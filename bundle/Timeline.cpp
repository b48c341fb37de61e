#include "bundle/Timeline.h"

#include "passes/Cost.h"
#include "passes/Passes.h"

using namespace mlir;

namespace neb::bundle {
namespace {

using TaskId = size_t;

/// A run of a stage on a cloud, a tensor's turn on one direction of a link, or a mere meeting
/// point, which takes no resource.
struct Task {
  Attribute resource;
  double seconds = 0;
  /// How long after the resource is free again the result arrives.
  double latency = 0;
  int64_t priority = 0;
  SmallVector<TaskId, 2> successors;
  int waitingFor = 0;
  double readyAt = 0;
};

class Timeline {
public:
  explicit Timeline(ModuleOp module)
      : module(module), inFlight(*findOp<ScheduleOp>(module).getInFlight()) {
    for (CloudOp cloud : module.getOps<CloudOp>())
      clouds[cloud.getNameAttr()] = {.op = cloud, .stepStart = addTask({})};
  }

  /// Returns the task that ends when the step has ended in every cloud.
  TaskId addStep(ArrayRef<GraphOp> graphs) {
    for (GraphOp graph : graphs)
      addGraph(graph);
    TaskId end = addTask({});
    for (auto &[name, cloud] : clouds) {
      cloud.stepStart = cloud.graphEnds.back();
      cloud.graphEnds.clear();
      order(cloud.stepStart, end);
    }
    return end;
  }

  /// Of the tasks that can start soonest, the most urgent and then the oldest goes first.
  void play() {
    std::vector<TaskId> ready;
    for (auto [id, task] : llvm::enumerate(tasks))
      if (task.waitingFor == 0)
        ready.push_back(id);
    DenseMap<Attribute, double> freeAt;
    auto rank = [&](TaskId id) {
      const Task &task = tasks[id];
      return std::tuple(std::max(task.readyAt, freeAt.lookup(task.resource)), task.priority, id);
    };
    while (!ready.empty()) {
      auto next = std::ranges::min_element(ready, {}, rank);
      const Task &task = tasks[*next];
      double end = std::get<0>(rank(*next)) + task.seconds;
      ready.erase(next);
      if (task.resource)
        freeAt[task.resource] = end;
      for (TaskId id : task.successors) {
        tasks[id].readyAt = std::max(tasks[id].readyAt, end + task.latency);
        if (--tasks[id].waitingFor == 0)
          ready.push_back(id);
      }
    }
  }

  double readyAt(TaskId id) const { return tasks[id].readyAt; }

  double secondsOf(StageOp stage) {
    auto [entry, isNew] = stageSeconds.try_emplace(stage, 0);
    if (isNew)
      for (Operation &op : stage.getBody()->without_terminator())
        entry->second += estimateSeconds(&op, clouds[stage.getCloudAttr().getAttr()].op);
    return entry->second;
  }

private:
  struct Cloud {
    CloudOp op;
    TaskId stepStart = 0;
    /// For each graph of this step so far, when it and all before it have ended here.
    std::vector<TaskId> graphEnds;
  };

  TaskId addTask(Task task) {
    tasks.push_back(std::move(task));
    return tasks.size() - 1;
  }

  void order(TaskId before, TaskId after) {
    tasks[before].successors.push_back(after);
    ++tasks[after].waitingFor;
  }

  TaskId addStage(StageOp stage, bool isUpdate) {
    StringAttr name = stage.getCloudAttr().getAttr();
    TaskId id = addTask({.resource = name,
                         .seconds = secondsOf(stage),
                         .priority = static_cast<int64_t>(stage.getPriority())});
    const Cloud &cloud = clouds[name];
    size_t current = cloud.graphEnds.size() - 1;
    size_t window = isUpdate ? 1 : inFlight;
    order(current >= window ? cloud.graphEnds[current - window] : cloud.stepStart, id);
    order(id, cloud.graphEnds.back());
    return id;
  }

  TaskId addTransfer(TransferOp transfer) {
    LinkOp link = findLink(module, transfer.getSource(), transfer.getTarget());
    std::optional<double> bandwidth = link.getBandwidth();
    return addTask({.resource = ArrayAttr::get(
                        module.getContext(), {transfer.getSourceAttr(), transfer.getTargetAttr()}),
                    .seconds = bandwidth ? 8 * wireBytes(transfer) / *bandwidth : 0,
                    .latency = link.getRtt().value_or(0) / 2});
  }

  void addGraph(GraphOp graph) {
    for (auto &[name, cloud] : clouds) {
      TaskId end = addTask({});
      order(cloud.graphEnds.empty() ? cloud.stepStart : cloud.graphEnds.back(), end);
      cloud.graphEnds.push_back(end);
    }
    DenseMap<Operation *, TaskId> ids;
    for (Operation &op : *graph.getBody()) {
      if (auto stage = dyn_cast<StageOp>(op))
        ids[&op] = addStage(stage, graph.getMode() == GraphMode::Update);
      else if (auto transfer = dyn_cast<TransferOp>(op))
        ids[&op] = addTransfer(transfer);
      else
        continue;
      for (Value operand : op.getOperands())
        if (auto source = ids.find(operand.getDefiningOp()); source != ids.end())
          order(source->second, ids.at(&op));
    }
  }

  ModuleOp module;
  size_t inFlight;
  llvm::MapVector<StringAttr, Cloud> clouds;
  DenseMap<Operation *, double> stageSeconds;
  std::vector<Task> tasks;
};

} // namespace

double wireBytes(Value value) {
  return static_cast<double>(elementTypeOf(value).isInteger(1) ? llvm::divideCeil(sizeOf(value), 8)
                                                               : bytesOf(value));
}

SmallVector<GraphOp> typicalStep(ModuleOp module, const job::Batching &batching) {
  SmallVector<GraphOp> train = graphsOf(module, GraphMode::Train);
  SmallVector<GraphOp> step;
  double covered = 0;
  for (size_t bucket = train.size(); bucket-- > 0;) {
    covered += batching.buckets[bucket].share;
    step.resize(std::llround(covered * batching.microBatches), train[bucket]);
  }
  step.push_back(graphsOf(module, GraphMode::Update).front());
  return step;
}

StepTime predictStep(ModuleOp module, ArrayRef<GraphOp> step) {
  // A cloud starts a step while others still end the one before, so the second step is typical.
  Timeline timeline(module);
  TaskId first = timeline.addStep(step);
  TaskId second = timeline.addStep(step);
  timeline.play();

  StepTime time{timeline.readyAt(second) - timeline.readyAt(first)};
  for (GraphOp graph : step)
    for (StageOp stage : graph.getOps<StageOp>())
      time.busySeconds[stage.getCloud()] += timeline.secondsOf(stage);
  return time;
}

} // namespace neb::bundle
