// Greedy fusion. Each node starts as a group, and joins the groups of its operands and of other
// readers of its operands wherever the result is still one loop nest and closes no cycle.
#include "backends/fusion/Grouping.h"

#include <llvm/ADT/BitVector.h>

#include <queue>

namespace neb::fusion {

Domain Domain::of(Sizes shape) {
  int64_t axis = columnAxis(shape), columns = axis < 0 ? 1 : shape[axis];
  return {product(shape) / columns, columns};
}

namespace {

/// Larger kernels run out of registers, take long to compile, and are seldom shared.
constexpr size_t kMostMembers = 96;
/// How many of the latest other readers of an operand a node tries to join.
constexpr size_t kMostSiblings = 4;
/// The results of joined products are all in memory at once.
constexpr size_t kMostProducts = 3;

/// `to` reads `from`, or overwrites what `from` reads.
struct Edge {
  NodeId from;
  NodeId to;
  int operand; ///< Of `to`, or -1 if the edge only orders.
};

class Fuser {
public:
  explicit Fuser(const Graph &graph)
      : graph(graph), live(graph.size()), incoming(graph.size()), outgoing(graph.size()),
        leader(graph.size()), groups(graph.size()), visits(graph.size()) {}

  std::vector<Group> run() {
    markLive();
    // A node's edges appear only when its turn comes, which keeps searches for cycles short.
    for (unsigned id : live.set_bits()) {
      connect(static_cast<NodeId>(id));
      place(static_cast<NodeId>(id));
    }
    return schedule();
  }

private:
  void markLive() {
    for (NodeId id = graph.size() - 1; id >= 0; --id) {
      const Node &node = graph[id];
      if (!node.isOutput && !live[id])
        continue;
      live.set(id);
      for (const Tensor &operand : node.operands)
        live.set(operand.node);
      if (node.overwrites != kNoNode)
        live.set(node.overwrites);
      // A call writes all its results.
      if (node.kind == NodeKind::CallResult)
        for (const Tensor &output : graph.calls[node.call].outputs)
          live.set(output.node);
    }
  }

  void connect(NodeId id) {
    const Node &node = graph[id];
    llvm::SmallVector<Edge> &edges = incoming[id];
    for (auto [index, operand] : llvm::enumerate(node.operands))
      edges.push_back({operand.node, id, static_cast<int>(index)});
    if (node.overwrites != kNoNode) {
      edges.push_back({node.overwrites, id, -1});
      for (const Edge &read : outgoing[node.overwrites])
        edges.push_back({read.to, id, -1});
    }
    for (const Edge &edge : edges)
      outgoing[edge.from].push_back(edge);
  }

  bool isFusible(NodeId id) const {
    return graph[id].isComputed() && graph[id].kind != NodeKind::CallResult;
  }

  const Domain &domainOf(NodeId id) const { return groups[leader[id]].domain; }

  void place(NodeId id) {
    const Node &node = graph[id];
    leader[id] = node.kind == NodeKind::CallResult ? graph.calls[node.call].outputs[0].node : id;
    groups[leader[id]].members.push_back(id);
    if (node.kind == NodeKind::CallResult)
      joinProducts(lastCallResult = id);
    if (!isFusible(id))
      return;
    if (graph.widens(id) || !joinAsRowValue(id)) {
      bool reduces = node.kind == NodeKind::RowReduce || node.kind == NodeKind::ColumnSum;
      groups[id].domain = Domain::of(reduces ? node.operands[0].shape() : Sizes(node.shape));
    }
    // A widening belongs with its reader, which has yet to come, and which then looks through it.
    if (graph.widens(id))
      return;
    for (const Edge &edge : incoming[id])
      if (tryToMerge(edge.from, id) && graph.widens(edge.from))
        tryToMerge(graph[edge.from].operands[0].node, id);
    // Readers of an older tensor may stand far apart, and one would store f32 for the other.
    for (const Tensor &operand : node.operands)
      joinSiblings(id, graph.widens(operand.node) && graph.isWhole(operand) &&
                               graph[operand.node].operands[0].node == lastCallResult
                           ? graph[operand.node].operands[0]
                           : operand);
  }

  /// Projections of one tensor, as into queries, keys and values, are one step that reads it once.
  /// Narrow ones, as LoRA's first factors, are joined apart, since the wide ones wait for them.
  void joinProducts(NodeId id) {
    const Call &call = graph.calls[graph[id].call];
    if (!isProjection(id))
      return;
    NodeId earlier = std::exchange(lastProjections[graph[id].shape.back() <= Call::kMostRank], id);
    if (earlier == kNoNode)
      return;
    const Call &other = graph.calls[graph[earlier].call];
    auto kindOf = [&](const Call &it) {
      return std::tuple(graph.typeOf(it.inputs[1]), it.packedBits, it.op->hasAttr(kInIntegersAttr));
    };
    if (other.inputs[0] == call.inputs[0] && kindOf(other) == kindOf(call) &&
        groups[leader[earlier]].members.size() < kMostProducts &&
        flowsOnlyDirectly(leader[earlier], id))
      merge(leader[earlier], id);
  }

  bool isProjection(NodeId id) const {
    const Call &call = graph.calls[graph[id].call];
    return llvm::isa<MatmulOp>(call.op) && !call.op->hasAttr(kZeroTailAttr) &&
           graph[id].overwrites == kNoNode && call.outputs[0].layout.rank() == 2 &&
           call.outputs[0].layout.isDense() && graph[call.inputs[1].node].kind == NodeKind::Input;
  }

  /// Arithmetic on the result of a row's reduction stays in that kernel, once for each row.
  bool joinAsRowValue(NodeId id) {
    if (graph[id].kind != NodeKind::Map)
      return false;
    int64_t size = product(graph[id].shape);
    return llvm::any_of(graph[id].operands, [&](const Tensor &operand) {
      const Domain &domain = domainOf(operand.node);
      if (domain.columns == 1 || domain.rows != size || product(graph[operand.node].shape) != size)
        return false;
      groups[id].domain = domain;
      return tryToMerge(operand.node, id);
    });
  }

  /// Kernels that read one large tensor are joined, so that it leaves memory once.
  void joinSiblings(NodeId id, const Tensor &operand) {
    Domain domain = domainOf(id);
    if (!graph.isWhole(operand) || domain.rows == 1 ||
        operand.layout.elements() != domain.rows * domain.columns)
      return;
    for (const Edge &read : llvm::ArrayRef(outgoing[operand.node]).take_back(kMostSiblings + 1))
      tryToMerge(read.to, id);
  }

  /// Whether one kernel can hold both ends: they must meet each element at the same moment.
  bool staysInKernel(const Edge &edge, const Domain &domain) const {
    const Node &from = graph[edge.from], &to = graph[edge.to];
    auto readsInStep = [&](const Node &reader, size_t operand, const Node &written) {
      return written.kind != NodeKind::ColumnSum && !reader.readsFromMemory(operand) &&
             domain.address(reader.operands[operand].layout) ==
                 domain.address(Layout::dense(written.shape));
    };
    if (edge.operand >= 0)
      return readsInStep(to, edge.operand, from);
    for (auto [index, operand] : llvm::enumerate(from.operands))
      if (operand.node == to.overwrites && !readsInStep(from, index, to))
        return false;
    return true;
  }

  /// Whether all that `second` needs of `first` could stay within one kernel.
  bool flowsOnlyDirectly(NodeId first, NodeId second) {
    ++visit;
    llvm::SmallVector<NodeId> pending = {first};
    visits[first] = visit;
    while (!pending.empty()) {
      NodeId group = pending.pop_back_val();
      for (NodeId member : groups[group].members)
        for (const Edge &edge : outgoing[member]) {
          NodeId next = leader[edge.to];
          if (next == second) {
            if (group != first || !isFusible(first) || !staysInKernel(edge, groups[first].domain))
              return false;
          } else if (std::exchange(visits[next], visit) != visit) {
            pending.push_back(next);
          }
        }
    }
    return true;
  }

  bool tryToMerge(NodeId earlier, NodeId later) {
    NodeId first = leader[earlier], second = leader[later];
    if (first == second || !isFusible(earlier) || domainOf(earlier) != domainOf(later) ||
        groups[first].members.size() + groups[second].members.size() > kMostMembers ||
        !flowsOnlyDirectly(second, first) || !flowsOnlyDirectly(first, second))
      return false;
    merge(first, second);
    return true;
  }

  void merge(NodeId first, NodeId second) {
    for (NodeId member : std::exchange(groups[second].members, {})) {
      leader[member] = first;
      groups[first].members.push_back(member);
    }
  }

  void finish(Group &group) const {
    llvm::sort(group.members);
    for (NodeId id : group.members) {
      auto leaves = [&](const Edge &edge) {
        return edge.operand >= 0 && leader[edge.to] != leader[id];
      };
      if (graph[id].isOutput || !isFusible(id) || llvm::any_of(outgoing[id], leaves))
        group.stored.push_back(id);
    }
  }

  /// Keeps the stage's own order, but for stores to variables: these run as soon as they can,
  /// which frees their operands.
  NodeId urgency(const Group &group) const {
    const Node &first = graph[group.members.front()];
    bool isStore = first.overwrites != kNoNode &&
                   graph[graph.bufferOf(first.overwrites)].kind == NodeKind::Input;
    return isStore || !first.isComputed() ? -1 : group.members.front();
  }

  std::vector<Group> schedule() {
    std::vector<int> waitingFor(graph.size());
    for (unsigned id : live.set_bits())
      for (const Edge &edge : incoming[id])
        waitingFor[leader[id]] += leader[edge.from] != leader[id];

    using Entry = std::pair<NodeId, NodeId>;
    std::priority_queue<Entry, std::vector<Entry>, std::greater<>> ready;
    for (NodeId id = 0; id < graph.size(); ++id) {
      finish(groups[id]);
      if (!groups[id].members.empty() && waitingFor[id] == 0)
        ready.emplace(urgency(groups[id]), id);
    }
    std::vector<Group> order;
    while (!ready.empty()) {
      NodeId id = ready.top().second;
      ready.pop();
      for (NodeId member : groups[id].members)
        for (const Edge &edge : outgoing[member])
          if (NodeId next = leader[edge.to]; next != id && --waitingFor[next] == 0)
            ready.emplace(urgency(groups[next]), next);
      if (graph[id].isComputed())
        order.push_back(groups[id]);
    }
    assert(llvm::all_of(waitingFor, [](int count) { return count == 0; }) && "groups form a cycle");
    return order;
  }

  const Graph &graph;
  llvm::BitVector live;
  std::vector<llvm::SmallVector<Edge>> incoming;
  std::vector<llvm::SmallVector<Edge>> outgoing;
  std::vector<NodeId> leader; ///< Each node's group, by its index in `groups`.
  std::vector<Group> groups;
  std::vector<int> visits;
  int visit = 0;
  NodeId lastCallResult = kNoNode;
  std::array<NodeId, 2> lastProjections = {kNoNode, kNoNode}; ///< The wide and the narrow one.
};

} // namespace

std::vector<Group> formGroups(const Graph &graph) { return Fuser(graph).run(); }

} // namespace neb::fusion
