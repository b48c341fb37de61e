#include "backends/fusion/Schedule.h"

#include "backends/fusion/Buffers.h"
#include "backends/fusion/Pitch.h"

#include <fmt/ranges.h>

namespace neb::fusion {

llvm::SmallVector<const Call *, 1> Schedule::callsOf(const Group &step) const {
  llvm::SmallVector<const Call *, 1> calls;
  for (NodeId member : step.members)
    if (int32_t call = graph[member].call; call >= 0 && graph.calls[call].outputs[0].node == member)
      calls.push_back(&graph.calls[call]);
  return calls;
}

Place Schedule::placeOf(const Tensor &tensor) const {
  Place place = *graph[graph.bufferOf(tensor.node)].place;
  place.offsetBytes += tensor.layout.offset * byteWidth(graph.typeOf(tensor));
  return place;
}

static std::string_view nameOf(const Node &node) {
  if (node.origin == "unary")
    return stringifyEnum(std::get<UnaryKind>(node.function));
  if (node.origin == "binary")
    return stringifyEnum(std::get<BinaryKind>(node.function));
  return node.origin;
}

std::string Schedule::describe(const Group &step) const {
  std::vector<std::string_view> names;
  for (NodeId member : step.members)
    if (std::string_view name = nameOf(graph[member]); !llvm::is_contained(names, name))
      names.push_back(name);
  return fmt::format("{} {}x{}", fmt::join(names, "+"), step.domain.rows, step.domain.columns);
}

static bool usesF64(StageOp stage) {
  auto isF64 = [](mlir::Value value) { return elementTypeOf(value).isF64(); };
  return llvm::any_of(*stage.getBody(), [&](mlir::Operation &op) {
    return llvm::any_of(op.getOperands(), isF64) || llvm::any_of(op.getResults(), isF64);
  });
}

Result<Schedule> scheduleStage(StageOp stage, ConstantPool &constants, CallAbilities abilities) {
  if (usesF64(stage))
    return badInput("stage \"{}\" computes with f64, which no device does; export the model in f32",
                    std::string_view(stage.getName()));
  Schedule schedule = {stage.clone(), Graph(stage.getContext())};
  Lowering(schedule.graph, constants, abilities).lowerStage(*schedule.stage);
  schedule.steps = formGroups(schedule.graph);
  alignRows(schedule.graph, abilities.rowAlignment);
  schedule.scratchBytes = planBuffers(schedule.graph, schedule.steps);
  return schedule;
}

} // namespace neb::fusion
