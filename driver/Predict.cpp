#include "driver/Predict.h"

#include "passes/Passes.h"
#include "passes/compress/Codecs.h"
#include "passes/plan/Sketch.h"

using namespace mlir;

namespace neb {
namespace {

/// All that one stage sends to one device is one message.
plan::Flow describeFlow(GraphOp graph, const Topology &topology) {
  plan::Flow flow;
  DenseMap<Operation *, int> positions;
  std::map<std::pair<int, int>, std::pair<int, double>> messages;
  for (Operation &op : *graph.getBody()) {
    if (auto stage = dyn_cast<StageOp>(op)) {
      int device = topology.indexOf(stage.getDevice());
      llvm::SmallSetVector<int, 4> needs;
      for (Value operand : stage.getInputs())
        if (auto source = positions.find(operand.getDefiningOp()); source != positions.end())
          needs.insert(source->second);
      positions[stage] = flow.size();
      flow.push_back({.device = device,
                      .seconds = stage.getSeconds(),
                      .priority = static_cast<int64_t>(stage.getPriority()),
                      .yields = stage.getYields(),
                      .needs = {needs.begin(), needs.end()}});
    } else if (auto transfer = dyn_cast<TransferOp>(op);
               transfer && transfer.getStandsInFor().empty()) {
      int from = topology.indexOf(transfer.getSource()),
          to = topology.indexOf(transfer.getTarget());
      int source = positions.at(transfer.getInput().getDefiningOp());
      LinkOp link = topology.links[*topology.linkBetween(from, to)];
      auto [message, isNew] = messages.try_emplace({source, to}, flow.size(), 0);
      if (isNew)
        flow.push_back(
            {.lane = topology.laneOf(from, to), .latency = latencyOf(link), .needs = {source}});
      auto &[position, bytes] = message->second;
      flow[position].seconds = sendingSeconds(link, bytes += estimateBytes(transfer));
      positions[transfer] = position;
    }
  }
  return flow;
}

/// A typical step's micro-batches of one data set, longest rows first.
SmallVector<GraphOp> listMicroBatches(ScheduleOp schedule, GraphMode mode, int64_t batches = 1) {
  auto buckets = llvm::filter_to_vector(graphsOf(schedule.getParentOp(), mode), [&](GraphOp graph) {
    return graph.getFirstStep() == 0 && graph.getData() == schedule.getData() &&
           graph.getSurvey().value_or(SurveyKind::Step) == SurveyKind::Step;
  });
  if (buckets.empty())
    return {};
  std::vector<int64_t> counts =
      plan::apportion(sharesOf(buckets), batches * schedule.getMicroBatches());
  SmallVector<GraphOp> graphs;
  for (auto [graph, count] : llvm::reverse(llvm::zip(buckets, counts)))
    graphs.append(count, graph);
  return graphs;
}

plan::Step emptyStep(const Topology &topology) {
  return {plan::listDevices(topology, llvm::map_to_vector(topology.devices, [](DeviceOp device) {
                              return *device.getInFlight();
                            }))};
}

} // namespace

double predictEvaluation(ModuleOp module, ArrayRef<int64_t> rows) {
  // So many batches of a round are played, and stand for the rest.
  constexpr int64_t kPlayedBatches = 8;
  Topology topology(module);
  std::map<Operation *, plan::Flow> flows;
  plan::Step round = emptyStep(topology);
  double repeats = 0;
  for (ScheduleOp schedule : module.getOps<ScheduleOp>()) {
    DataSetOp data = *std::next(module.getOps<DataSetOp>().begin(), schedule.getData());
    double batches = static_cast<double>(rows[schedule.getData()]) / data.getBatchSize();
    int64_t played = std::min<int64_t>(kPlayedBatches, std::ceil(batches));
    if (played == 0)
      continue;
    repeats = std::max(repeats, batches / played);
    std::vector<const plan::Flow *> &tasks = round.microBatches.emplace_back();
    for (GraphOp graph : listMicroBatches(schedule, GraphMode::Eval, played)) {
      if (!flows.contains(graph))
        flows[graph] = describeFlow(graph, topology);
      tasks.push_back(&flows[graph]);
    }
  }
  return flows.empty() ? 0 : repeats * plan::simulate(round);
}

StepPrediction predictStep(ModuleOp module) {
  Topology topology(module);
  auto deviceNamed = [&](StringRef name) { return topology.devices[topology.indexOf(name)]; };
  StepPrediction prediction;
  std::map<Operation *, plan::Flow> flows;
  auto add = [&](GraphOp graph) {
    double runs = 1.0 / std::max<int64_t>(1, graph.getPeriod());
    for (StageOp stage : graph.getOps<StageOp>())
      prediction.busySeconds[stage.getDevice()] +=
          runs * stage.getSeconds() /
          (graph.runsOnce() ? 1 : deviceNamed(stage.getDevice()).getReplicas());
    for (TransferOp transfer : graph.getOps<TransferOp>())
      prediction.wireBytes[{deviceNamed(transfer.getSource()).getCloudName(),
                            deviceNamed(transfer.getTarget()).getCloudName()}] +=
          transfer.getStandsInFor().empty() ? runs * estimateBytes(transfer) : 0;
    if (!flows.contains(graph))
      flows[graph] = describeFlow(graph, topology);
    return &flows[graph];
  };

  plan::Step usual = emptyStep(topology);
  plan::Step survey = usual;
  for (ScheduleOp schedule : module.getOps<ScheduleOp>())
    for (auto [step, mode] : {std::pair(&usual, GraphMode::Train), {&survey, GraphMode::Survey}})
      llvm::transform(listMicroBatches(schedule, mode),
                      std::back_inserter(step->microBatches.emplace_back()), add);
  for (GraphOp graph : graphsOf(module, GraphMode::Tally))
    if (graph.getSurvey() == SurveyKind::Step)
      survey.updates.push_back(add(graph));
  // One step in each period also runs the graphs that have one.
  plan::Step full = usual;
  int64_t period = 1;
  SmallVector<GraphOp> delayed;
  for (GraphOp graph : graphsOf(module, GraphMode::Update)) {
    if (graph.getFirstStep() > 0)
      continue;
    const plan::Flow *flow = add(graph);
    period = std::max(period, graph.getPeriod());
    if (graph.getDelay() > 0)
      delayed.push_back(graph);
    else
      full.updates.push_back(flow);
    if (graph.getPeriod() == 0)
      usual.updates.push_back(flow);
  }
  double usualSeconds = period > 1 ? plan::simulate(usual) : 0;
  double seconds = plan::simulate(full) + (period - 1) * usualSeconds;
  std::map<int, double> lanes;
  for (GraphOp graph : delayed) {
    // It takes its stages' time, and whatever else of it the delay does not hide.
    std::map<int, double> devices;
    for (const plan::Activity &one : flows[graph])
      (one.device ? devices[*one.device] : lanes[*one.lane]) += one.seconds;
    plan::Step blocking = usual;
    blocking.updates.push_back(&flows[graph]);
    seconds += std::max(*llvm::max_element(llvm::make_second_range(devices)),
                        plan::simulate(blocking) - (1 + graph.getDelay()) * usualSeconds);
  }
  for (const auto &[lane, busy] : lanes)
    seconds = std::max(seconds, busy);
  prediction.seconds = seconds / period;
  if (!survey.updates.empty())
    prediction.seconds += plan::simulate(survey);
  return prediction;
}

} // namespace neb
