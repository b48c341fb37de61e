#include "backends/fusion/Pitch.h"

#include <llvm/ADT/MapVector.h>

namespace neb::fusion {

void alignRows(Graph &graph, int64_t alignment) {
  llvm::MapVector<NodeId, llvm::SmallVector<Layout *>> layouts;
  for (Call &call : graph.calls)
    for (const Tensor &tensor : llvm::concat<Tensor>(call.inputs, call.outputs))
      if (const Node &node = graph[tensor.node];
          llvm::isa<MatmulOp>(call.op) && node.isComputed() && !node.place && !node.shape.empty() &&
          node.shape.back() >= kLeastAlignedWidth && node.shape.back() % alignment != 0)
        layouts[tensor.node];
  if (layouts.empty())
    return;

  auto note = [&](Tensor &tensor) {
    if (auto *found = layouts.find(tensor.node); found != layouts.end())
      found->second.push_back(&tensor.layout);
  };
  for (Call &call : graph.calls)
    for (Tensor &tensor : llvm::concat<Tensor>(call.inputs, call.outputs))
      llvm::isa<MatmulOp>(call.op) ? note(tensor) : void(layouts.erase(tensor.node));
  for (NodeId id = 0; id < graph.size(); ++id) {
    // Nodes that share memory must lie alike, and a gather has counted its steps already.
    if (graph[id].overwrites != kNoNode || graph[id].kind == NodeKind::ColumnSum) {
      layouts.erase(id);
      layouts.erase(graph[id].overwrites);
    }
    for (auto [index, operand] : llvm::enumerate(graph[id].operands))
      graph[id].readsFromMemory(index) ? void(layouts.erase(operand.node)) : note(operand);
  }

  for (auto &[id, all] : layouts) {
    Node &node = graph[id];
    node.pitch = static_cast<int64_t>(llvm::alignTo(node.shape.back(), alignment));
    Layout stored = node.layout();
    if (!llvm::all_of(all, [&](Layout *layout) { return layout->within(stored).has_value(); })) {
      node.pitch = 0;
      continue;
    }
    for (Layout *layout : all)
      *layout = *layout->within(stored);
  }
}

} // namespace neb::fusion
