#include "bundle/Timeline.h"

#include "ir/Ensemble.h"
#include "passes/Cost.h"
#include "passes/Passes.h"
#include "passes/compress/Codecs.h"
#include "passes/plan/Simulation.h"
#include "passes/schedule/Footprint.h"

using namespace mlir;

namespace neb::bundle {
namespace {

/// Replicas share an update, and exchange what it reads and writes.
double secondsOf(StageOp stage, CloudOp cloud, bool isUpdate) {
  if (!isUpdate || cloud.getReplicas() == 1)
    return estimateSeconds(stage);
  double stored = 0;
  for (WriteOp write : stage.getOps<WriteOp>())
    stored += bytesOf(write.getValue());
  return estimateSeconds(stage) / cloud.getReplicas() + exchangeSeconds(cloud, stored / 2);
}

/// All that one stage sends to one cloud is one message.
plan::Flow describeFlow(GraphOp graph, const Topology &topology) {
  plan::Flow flow;
  DenseMap<Operation *, int> positions;
  std::map<std::pair<int, int>, std::pair<int, double>> messages;
  for (Operation &op : *graph.getBody()) {
    if (auto stage = dyn_cast<StageOp>(op)) {
      int cloud = topology.indexOf(stage.getCloud());
      llvm::SmallSetVector<int, 4> needs;
      for (Value operand : stage.getInputs())
        if (auto source = positions.find(operand.getDefiningOp()); source != positions.end())
          needs.insert(source->second);
      positions[stage] = flow.size();
      flow.push_back({.cloud = cloud,
                      .seconds = secondsOf(stage, topology.clouds[cloud],
                                           graph.getMode() == GraphMode::Update),
                      .priority = static_cast<int64_t>(stage.getPriority()),
                      .yields = stage.getYields(),
                      .needs = llvm::to_vector<2>(needs)});
    } else if (auto transfer = dyn_cast<TransferOp>(op)) {
      int from = topology.indexOf(transfer.getSource()),
          to = topology.indexOf(transfer.getTarget());
      int source = positions.at(transfer.getInput().getDefiningOp());
      LinkOp link = topology.links[*topology.linkBetween(from, to)];
      auto [message, isNew] = messages.try_emplace({source, to}, flow.size(), 0);
      if (isNew)
        flow.push_back(
            {.lane = topology.laneOf(from, to), .latency = latencyOf(link), .needs = {source}});
      auto &[position, bytes] = message->second;
      flow[position].seconds = sendingSeconds(link, bytes += wireBytes(transfer));
      positions[transfer] = position;
    }
  }
  return flow;
}

} // namespace

double wireBytes(TransferOp transfer) {
  Value sent = transfer.getInput();
  if (auto limit = transfer->getAttrOfType<IntegerAttr>(kLimitAttr))
    return sizeOf(sent) * llvm::Log2_64_Ceil(limit.getInt()) / 8.0;
  if (transfer->hasAttr(kCarriesAttr) && elementTypeOf(sent).isInteger(1))
    return sizeOf(sent) / 8.0;
  if (auto stage = sent.getDefiningOp<StageOp>()) {
    Value inside = stage.getBody()->back().getOperand(cast<OpResult>(sent).getResultNumber());
    if (auto passed = dyn_cast<BlockArgument>(inside))
      if (auto input = stage.getInputs()[passed.getArgNumber()].getDefiningOp<InputOp>();
          input && input.getRole() == InputRole::Mask)
        return sizeOf(sent) / 8.0;
  }
  return estimateBytes(transfer);
}

SmallVector<GraphOp> firstGraphsOf(ModuleOp module, GraphMode mode) {
  return llvm::filter_to_vector(graphsOf(module, mode),
                                [](GraphOp graph) { return graph.getFirstStep() == 0; });
}

SmallVector<GraphOp> typicalStep(ModuleOp module) {
  SmallVector<GraphOp> train = firstGraphsOf(module, GraphMode::Train), step;
  auto counts = plan::apportion(sharesOf(train), findOp<ScheduleOp>(module).getMicroBatches());
  for (auto [graph, count] : llvm::reverse(llvm::zip(train, counts)))
    step.append(count, graph);
  step.push_back(graphsOf(module, GraphMode::Update).front());
  return step;
}

StepTime predictStep(ModuleOp module, ArrayRef<GraphOp> graphs) {
  Topology topology(module);
  std::map<Operation *, plan::Flow> flows;
  plan::Step step;
  StepTime time;
  for (GraphOp graph : graphs) {
    if (!flows.contains(graph))
      flows[graph] = describeFlow(graph, topology);
    const plan::Flow &flow = flows[graph];
    bool isUpdate = graph.getMode() == GraphMode::Update;
    (isUpdate ? step.update : step.microBatches.emplace_back()) = &flow;
    for (const plan::Activity &activity : flow)
      if (CloudOp cloud = activity.cloud ? topology.clouds[*activity.cloud] : CloudOp())
        time.busySeconds[cloud.getName()] +=
            activity.seconds / (isUpdate ? 1 : cloud.getReplicas());
  }
  for (CloudOp cloud : topology.clouds)
    step.inFlight.push_back(*cloud.getInFlight());
  time.seconds = plan::simulate(step, topology);
  return time;
}

llvm::StringMap<int64_t> predictMemory(ModuleOp module) {
  llvm::StringMap<Footprint> footprints = measureFootprints(module);
  llvm::StringMap<int64_t> bytes;
  for (CloudOp cloud : module.getOps<CloudOp>())
    bytes[cloud.getName()] =
        std::llround(footprints[cloud.getName()].bytesFor(*cloud.getInFlight()));
  return bytes;
}

} // namespace neb::bundle
