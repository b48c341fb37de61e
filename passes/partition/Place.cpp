#include "passes/Passes.h"
#include "passes/partition/Placer.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_PLACEPASS
#include "passes/Passes.h.inc"

namespace {

FailureOr<Cuts> readCuts(RouteOp op, const Route &route, const WeightOrder &order) {
  ArrayRef<Attribute> patterns = op.getCuts() ? op.getCutsAttr().getValue() : ArrayRef<Attribute>();
  if (patterns.size() + 1 != route.size())
    return emitError(op.getLoc(), "the route lacks cuts; run neb-plan first");
  Cuts cuts(patterns.size(), order.size());
  for (size_t i = 0, start = 0; i < patterns.size(); ++i) {
    StringRef pattern = cast<StringAttr>(patterns[i]);
    if (pattern.empty())
      continue;
    FailureOr<int> position = findCut(pattern, order, start, op.getLoc());
    if (failed(position))
      return failure();
    // The segments without a pattern before this one start here too, and so are empty.
    for (int &cut : MutableArrayRef(cuts).take_front(i + 1))
      cut = std::min(cut, *position);
    start = *position + 1;
  }
  return cuts;
}

/// Gives each segment its own copy of the ops between the skeleton's nodes.
class Repeater {
public:
  Repeater(const Route &route, const DenseMap<Attribute, int> &weightSegments, SymbolTable &symbols)
      : route(route), weightSegments(weightSegments), symbols(symbols) {}

  void repeatOperands(Operation *user, int segment) {
    for (OpOperand &operand : user->getOpOperands())
      operand.set(repeat(cast<OpResult>(operand.get()), segment, user));
  }

private:
  Value repeat(OpResult value, int segment, Operation *user) {
    Operation *op = value.getOwner();
    if (isa<InputOp>(op) || op->hasAttr(kPlaceAttr))
      return value;
    // A trained weight of another device is read there, and sent. A frozen one stands on both.
    VariableOp twin;
    if (auto home = weightSegments.find(accessedVariable(op));
        home != weightSegments.end() && route[home->second] != route[segment]) {
      auto weight = symbols.lookup<VariableOp>(accessedVariable(op).getValue());
      if (weight.getKind() == VariableKind::Frozen)
        twin = copyOn(route[segment], weight);
      else
        segment = home->second;
    }

    Operation *copy = copies.lookup({op, segment});
    if (!copy) {
      copy = copies[{op, segment}] = OpBuilder(user).clone(*op);
      setPlace(copy, {segment});
      if (twin)
        cast<ReadOp>(copy).setVariable(twin.getName());
      repeatOperands(copy, segment);
    }
    return copy->getResult(value.getResultNumber());
  }

  VariableOp copyOn(DeviceOp device, VariableOp weight) {
    std::string name = (weight.getName() + "@" + device.getName()).str();
    if (auto known = symbols.lookup<VariableOp>(name))
      return known;
    VariableOp copy = weight.clone();
    copy.setSymName(name);
    copy.setStoredName(weight.getKey());
    copy.setDevice(device.getName());
    symbols.insert(copy, std::next(Block::iterator(weight)));
    return copy;
  }

  const Route &route;
  const DenseMap<Attribute, int> &weightSegments;
  SymbolTable &symbols;
  DenseMap<std::pair<Operation *, int>, Operation *> copies;
};

struct PlaceOps : impl::PlacePassBase<PlaceOps> {
  void runOnOperation() override {
    if (failed(run(getOperation())))
      signalPassFailure();
  }

  static LogicalResult run(ModuleOp module) {
    FailureOr<Route> route = readRoute(module);
    if (failed(route))
      return failure();
    auto routeOp = findOp<RouteOp>(module);

    // The largest training graph goes first, since the cuts were chosen on it.
    SmallVector<GraphOp> graphs = graphsOf(module, GraphMode::Eval);
    llvm::append_range(graphs, graphsOf(module, GraphMode::Train));
    std::ranges::reverse(graphs);
    SymbolTable symbols(module);
    WeightOrder order;
    std::vector<Skeleton> skeletons;
    for (GraphOp graph : graphs)
      skeletons.emplace_back(graph, symbols, order);
    FailureOr<Cuts> cuts = readCuts(routeOp, *route, order);
    if (failed(cuts))
      return failure();

    Placer placer(*route, order.size());
    placer.cutAt(*cuts);
    for (const Skeleton &skeleton : skeletons) {
      std::vector<int> segments = placer.place(skeleton);
      if (segments.size() < skeleton.nodes.size())
        return reportStrandedData(skeleton.nodes[segments.size()], *route, routeOp.getLoc());
      for (auto [node, segment] : llvm::zip(skeleton.nodes, segments)) {
        auto input = dyn_cast<InputOp>(node.op);
        if (input)
          input.setDevice((*route)[segment].getName());
        if (!input || segment > 0)
          setPlace(node.op, {segment});
      }
    }

    DenseMap<Attribute, int> weightSegments;
    for (auto [i, weight] : llvm::enumerate(order)) {
      weightSegments[FlatSymbolRefAttr::get(weight)] = placer.segmentOfWeight(i);
      VariableOp(weight).setDevice((*route)[placer.segmentOfWeight(i)].getName());
    }
    for (auto [graph, skeleton] : llvm::zip(graphs, skeletons)) {
      Repeater repeater(*route, weightSegments, symbols);
      for (const Skeleton::Node &node : skeleton.nodes)
        repeater.repeatOperands(node.op, placeOf(node.op).segment);
      eraseDeadOps(*graph.getBody());
      for (Operation &op : *graph.getBody())
        op.removeDiscardableAttr(kStartsInAttr);
    }
    // The loss does not depend on these, so no device holds them.
    for (VariableOp variable : llvm::make_early_inc_range(module.getOps<VariableOp>()))
      if (variable.isParameter() && !order.contains(variable) && !variable.getStoredName())
        variable.erase();
    return success();
  }
};

} // namespace
} // namespace neb
