#include "backends/fusion/Buffers.h"

#include "backends/fusion/Constants.h"

#include <llvm/ADT/MapVector.h>
#include <llvm/ADT/SetVector.h>

namespace neb::fusion {
namespace {

/// In steps, with both ends included.
struct Lifetime {
  int first;
  int last;
  bool overlaps(const Lifetime &other) const { return first <= other.last && other.first <= last; }
};

struct Buffer {
  NodeId node;
  Lifetime lifetime;
  int64_t bytes;
  int64_t offset = 0;
};

} // namespace

/// For each node, the last step that writes it or reads it from memory.
static std::vector<int> findLastUses(const Graph &graph, llvm::ArrayRef<Group> groups) {
  std::vector<int> lastUse(graph.size(), -1);
  for (auto [step, group] : llvm::enumerate(groups))
    for (NodeId member : group.members) {
      lastUse[member] = static_cast<int>(step);
      for (const Tensor &operand : graph[member].operands)
        lastUse[operand.node] = static_cast<int>(step);
    }
  return lastUse;
}

/// A kernel stores an element only after its last read of that element, so it may store over an
/// operand that it reads in step with its own position.
static bool readsOnlyInStep(const Graph &graph, const Group &group, NodeId source,
                            const Addressing &written) {
  for (NodeId member : group.members)
    for (auto [index, operand] : llvm::enumerate(graph[member].operands))
      if (operand.node == source &&
          (graph[member].readsFromMemory(index) || group.domain.address(operand.layout) != written))
        return false;
  return true;
}

static void storeOverDyingOperands(Graph &graph, const Group &group,
                                   llvm::function_ref<bool(NodeId)> diesHere) {
  llvm::SmallSetVector<NodeId, 8> dying;
  for (NodeId member : group.members)
    for (const Tensor &operand : graph[member].operands)
      if (graph[operand.node].isComputed() && !graph[graph.bufferOf(operand.node)].place &&
          diesHere(operand.node) && !llvm::is_contained(group.members, operand.node))
        dying.insert(operand.node);

  for (NodeId id : group.stored) {
    Node &node = graph[id];
    if (node.overwrites != kNoNode || node.kind == NodeKind::ColumnSum)
      continue;
    Addressing written = group.domain.address(node.layout());
    const NodeId *source = llvm::find_if(dying, [&](NodeId other) {
      return graph[other].bytes() == node.bytes() &&
             byteWidth(graph[other].type) == byteWidth(node.type) &&
             readsOnlyInStep(graph, group, other, written);
    });
    if (source == dying.end())
      continue;
    // If the node is a result of the stage, the operand is computed in that result's memory.
    node.overwrites = *source;
    graph[graph.bufferOf(id)].place = std::exchange(node.place, std::nullopt);
    dying.erase(source);
  }
}

/// Places the largest buffers first, each in the lowest gap among those that live beside it.
static int64_t packArena(std::vector<Buffer> &buffers) {
  std::ranges::sort(buffers, {}, [](const Buffer &b) { return std::pair(-b.bytes, b.node); });
  std::vector<const Buffer *> placed; // By offset.
  int64_t size = 0;
  for (Buffer &buffer : buffers) {
    for (const Buffer *other : placed) {
      if (other->offset >= buffer.offset + buffer.bytes)
        break;
      if (other->lifetime.overlaps(buffer.lifetime))
        buffer.offset = std::max(buffer.offset, other->offset + other->bytes);
    }
    auto isLower = [&](const Buffer *other) { return other->offset < buffer.offset; };
    placed.insert(llvm::partition_point(placed, isLower), &buffer);
    size = std::max(size, buffer.offset + buffer.bytes);
  }
  return size;
}

int64_t planBuffers(Graph &graph, llvm::ArrayRef<Group> groups) {
  std::vector<int> lastUse = findLastUses(graph, groups);
  for (int step = 0; step < std::ssize(groups); ++step)
    if (graph[groups[step].members.front()].kind != NodeKind::CallResult)
      storeOverDyingOperands(graph, groups[step], [&](NodeId id) { return lastUse[id] == step; });

  llvm::MapVector<NodeId, Lifetime> lifetimes;
  for (int step = 0; step < std::ssize(groups); ++step)
    for (NodeId id : groups[step].stored)
      if (NodeId buffer = graph.bufferOf(id); !graph[buffer].place)
        lifetimes.try_emplace(buffer, Lifetime{step, step}).first->second.last = lastUse[id];

  std::vector<Buffer> buffers;
  for (auto [id, lifetime] : lifetimes)
    buffers.push_back(
        {id, lifetime, static_cast<int64_t>(llvm::alignTo(graph[id].bytes(), kBufferAlignment))});
  int64_t size = packArena(buffers);
  for (const Buffer &buffer : buffers)
    graph[buffer.node].place = {Space::Scratch, 0, buffer.offset};
  return size;
}

} // namespace neb::fusion
