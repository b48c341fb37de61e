#include "backends/fusion/Kernel.h"

namespace neb::fusion {
namespace {

class KernelBuilder {
public:
  KernelBuilder(const Graph &graph, const Domain &domain) : graph(graph), kernel{domain} {}

  Kernel build(const Group &group) {
    for (NodeId id : group.members)
      addMember(id);
    for (NodeId id : group.stored)
      if (const Node &node = graph[id]; node.kind != NodeKind::ColumnSum)
        add(access(Opcode::Write, {id, node.layout()}, {members.at(id)}));
    return std::move(kernel);
  }

private:
  int add(Instruction instruction) {
    kernel.instructions.push_back(std::move(instruction));
    return static_cast<int>(kernel.instructions.size()) - 1;
  }

  Instruction access(Opcode opcode, const Tensor &tensor, llvm::ArrayRef<int> operands = {}) const {
    return {.opcode = opcode,
            .type = graph.typeOf(tensor),
            .operands = llvm::SmallVector<int, 3>(operands),
            .place = graph[graph.bufferOf(tensor.node)].place.value_or(Place()),
            .addressing = kernel.domain.address(tensor.layout)};
  }

  int valueOf(const Tensor &tensor) {
    if (auto member = members.find(tensor.node); member != members.end())
      return member->second;
    const Node &node = graph[tensor.node];
    if (node.kind == NodeKind::Splat)
      return add({.opcode = Opcode::Constant, .type = node.type, .constant = node.splat});
    Instruction read =
        access(node.kind == NodeKind::Position ? Opcode::Position : Opcode::Read, tensor);
    for (int earlier : reads[tensor.node])
      if (kernel.instructions[earlier].addressing == read.addressing)
        return earlier;
    return reads[tensor.node].emplace_back(add(read));
  }

  void addMember(NodeId id) {
    const Node &node = graph[id];
    llvm::SmallVector<int, 3> operands;
    for (auto [index, operand] : llvm::enumerate(node.operands))
      if (!node.readsFromMemory(index))
        operands.push_back(valueOf(operand));
    members[id] = [&] {
      switch (node.kind) {
      case NodeKind::Gather:
        return add(access(Opcode::Gather, node.operands[0], operands));
      case NodeKind::MaskedRead:
        return add(access(Opcode::MaskedRead, node.operands[0], operands));
      case NodeKind::ColumnSum: {
        Instruction sum = access(Opcode::ColumnSum, {id, Layout()}, operands);
        sum.addressing.columnStride = 1;
        return add(sum);
      }
      case NodeKind::RowReduce:
        return add({Opcode::RowReduce, node.type, operands, node.function});
      default:
        if (node.function == Function(Movement::Copy))
          return operands.front();
        if (graph.widens(id) && !widened.contains(operands[0]))
          widened[operands[0]] = add({Opcode::Map, node.type, operands, node.function});
        if (graph.widens(id))
          return widened[operands[0]];
        return add({Opcode::Map, node.type, operands, node.function});
      }
    }();
  }

  const Graph &graph;
  Kernel kernel;
  llvm::DenseMap<NodeId, int> members;
  llvm::DenseMap<NodeId, llvm::SmallVector<int, 1>> reads;
  llvm::DenseMap<int, int> widened; ///< Each reader has a node for that, and they share one value.
};

} // namespace

Kernel buildKernel(const Graph &graph, const Group &group) {
  return KernelBuilder(graph, group.domain).build(group);
}

} // namespace neb::fusion
