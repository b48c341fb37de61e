#include "passes/schedule/Footprint.h"

#include "passes/Cost.h"
#include "passes/Passes.h"
#include "passes/precision/Attributes.h"

#include <llvm/ADT/TypeSwitch.h>

using namespace mlir;

namespace neb {
namespace {

/// The most bytes alive at once inside a stage. Views take none, elementwise ops mostly fuse into
/// their users, and a gradient is added to its accumulator as it is made.
int64_t workingBytes(StageOp stage) {
  auto takesRoom = [](Operation *op) {
    return !isView(op) && !isa<ReadOp, ConstantOp, IotaOp, PadOp>(op) &&
           llvm::none_of(op->getUsers(), llvm::IsaPred<YieldOp>) &&
           !(isa<MatmulOp, ScatterOp>(op) ? isWeightSized(op->getResult(0)) : op->hasOneUse());
  };
  DenseSet<Value> alive;
  int64_t bytes = 0, most = 0;
  for (Operation &op : llvm::reverse(*stage.getBody())) {
    for (Value operand : op.getOperands())
      if (Value value = viewedValue(operand);
          value.getDefiningOp() && takesRoom(value.getDefiningOp()) && alive.insert(value).second)
        bytes += bytesOf(value);
    most = std::max(most, bytes);
    for (Value result : op.getResults())
      bytes -= alive.erase(result) ? bytesOf(result) : 0;
  }
  return most;
}

/// An NPU's graph holds attention's scores whole: a mask for each, and this many while one runs.
constexpr double kWorkingScores = 4;

double scoreBytes(StageOp stage) {
  double all = 0, largest = 0;
  for (Operation &op : *stage.getBody())
    llvm::TypeSwitch<Operation *>(&op).Case<AttentionOp, AttentionGradOp>([&](auto attention) {
      double bytes = sizeof(float) * shapeOf(attention.getKey())[2] *
                     llvm::product_of(shapeOf(attention.getQuery()).drop_back());
      all += bytes;
      largest = std::max(largest, bytes);
    });
  return all + kWorkingScores * largest;
}

void addMicroBatch(GraphOp graph, llvm::StringMap<Footprint> &footprints) {
  llvm::StringMap<double> handedOn;
  for (TransferOp transfer : graph.getOps<TransferOp>())
    handedOn[transfer.getTarget()] += bytesOf(transfer);
  for (StageOp stage : graph.getOps<StageOp>()) {
    for (Value result : stage.getResults())
      handedOn[stage.getCloud()] += bytesOf(result);
    Footprint &footprint = footprints[stage.getCloud()];
    auto cloud = graph->getParentOfType<ModuleOp>().lookupSymbol<CloudOp>(stage.getCloud());
    double working = workingBytes(stage) + (cloud.getDevice() == "npu" ? scoreBytes(stage) : 0);
    footprint.fixedBytes = std::max(footprint.fixedBytes, working);
    footprint.bytesPerMicroBatch =
        std::max(footprint.bytesPerMicroBatch, handedOn[stage.getCloud()]);
  }
}

} // namespace

llvm::StringMap<Footprint> measureFootprints(ModuleOp module) {
  llvm::StringMap<Footprint> footprints;
  for (GraphOp graph : graphsOf(module, GraphMode::Train))
    addMicroBatch(graph, footprints);

  SymbolTable symbols(module);
  DenseSet<std::pair<Attribute, Attribute>> counted;
  for (GraphOp graph : module.getOps<GraphOp>()) {
    for (StageOp stage : graph.getOps<StageOp>()) {
      int64_t replicas = symbols.lookup<CloudOp>(stage.getCloud()).getReplicas();
      for (FlatSymbolRefAttr name : stage.getVariables()) {
        if (!counted.insert({stage.getCloudAttr(), name}).second)
          continue;
        auto variable = symbols.lookup<VariableOp>(name.getValue());
        bool isShared =
            variable.getKind() == VariableKind::State && !variable->hasAttr(kRoundedAttr);
        footprints[stage.getCloud()].fixedBytes +=
            static_cast<double>(specOf(variable.getType()).bytes()) / (isShared ? replicas : 1);
      }
    }
  }
  return footprints;
}

double typicalBytes(std::vector<double> sizes) {
  double least = llvm::sum_of(sizes) / 8 / std::max<size_t>(1, sizes.size());
  std::erase_if(sizes, [&](double size) { return size < least; });
  llvm::sort(sizes);
  return sizes.empty() ? 0 : sizes[sizes.size() / 2];
}

} // namespace neb
