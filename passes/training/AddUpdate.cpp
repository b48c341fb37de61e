#include "passes/Passes.h"
#include "passes/Placement.h"
#include "passes/Stages.h"
#include "passes/training/Optimizers.h"

#include <llvm/ADT/MapVector.h>

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_ADDUPDATEPASS
#include "passes/Passes.h.inc"

namespace {

/// What `torch.nn.utils.clip_grad_norm_` adds to the norm before dividing by it.
constexpr double kClipEpsilon = 1e-6;

class UpdateBuilder {
public:
  UpdateBuilder(ModuleOp module, OptimizerOp optimizer, const Route &route)
      : module(module), symbols(module), topology(module), optimizer(optimizer), route(route),
        ops(module.getContext()), b(ops, optimizer.getLoc()) {
    for (DeviceOp device : route)
      shares[device];
    module.walk([&](ReadOp read) {
      if (rankOf(read) == 1 &&
          llvm::any_of(read->getUsers(), llvm::IsaPred<LayerNormOp, RmsNormOp>))
        normWeights.insert(read.getVariable());
    });
    for (VariableOp variable : module.getOps<VariableOp>())
      if (variable.getKind() == VariableKind::Accumulator && variable.getOf())
        shares[variable.getDevice() ? symbols.lookup<DeviceOp>(*variable.getDevice()) : route[0]]
              [symbols.lookup<VariableOp>(*variable.getOf())]
                  .push_back(variable);
  }

  void build() {
    lossSum = accumulateOutput(kLossSumOutput);
    targets = accumulateOutput(kTargetsOutput);
    for (OutputOp output :
         llvm::to_vector(graphsOf(module, GraphMode::Train).front().getOps<OutputOp>()))
      if (StringRef name = output.getName(); name.starts_with(kScoreSumPrefix))
        scores.emplace_back(name.drop_front(kScoreSumPrefix.size()), accumulateOutput(name));
    auto graph = GraphOp::create(ops, b.loc, GraphMode::Update, "update");
    symbols.insert(graph);
    ops.setInsertionPointToEnd(graph.getBody());

    dropIdleDevices();

    // What each device receives: the count of targets, then every device's squared norm. The order
    // is the same everywhere, so all devices find the same norm to the last bit.
    DenseMap<DeviceOp, Values> received;
    for (auto &[device, share] : shares) {
      bool knowsLoss = device.getName() == lossSum.getDevice();
      Values totals = buildStage(Phase::Norm, "norm", device, {},
                                 [&](ValueRange) { return measure(share, knowsLoss); });
      if (knowsLoss) {
        b.create<OutputOp>(kLossOutput, totals.pop_back_val());
        for (StringRef name : llvm::make_first_range(llvm::reverse(scores)))
          b.create<OutputOp>(name, totals.pop_back_val());
      }
      for (auto &[target, arrived] : spread(totals, device)) {
        received[target].push_back(arrived[0]);
        if (knowsLoss)
          received[target].insert(received[target].begin(), arrived[1]);
      }
    }
    for (auto &[device, share] : shares) {
      Values operands;
      for (StringRef name : {kLearningRateInput, kClipNormInput, kStepInput})
        operands.push_back(b.create<InputOp>(scalarType(), InputRole::Setting, name,
                                             FlatSymbolRefAttr::get(device)));
      llvm::append_range(operands, received[device]);
      Values norm = buildStage(Phase::Update, "update", device, operands,
                               [&](ValueRange arguments) { return update(share, arguments); });
      b.create<OutputOp>(kGradientNormOutput, norm[0]);
    }
  }

private:
  /// A device's trained weights, each with the accumulators of its gradient.
  using Share = llvm::MapVector<VariableOp, SmallVector<VariableOp>>;

  RankedTensorType scalarType() { return RankedTensorType::get({}, ops.getF32Type()); }

  /// A device at the start of the route that trains nothing gets no gradient. Left out of the
  /// update too, it only streams, and never waits for a round trip.
  void dropIdleDevices() {
    for (DeviceOp first : route) {
      auto isThere = [&](DeviceOp device) { return device.getCloudName() == first.getCloudName(); };
      if (isThere(route.back()) || llvm::any_of(shares, [&](const auto &entry) {
            return isThere(entry.first) && !entry.second.empty();
          }))
        return;
      shares.remove_if([&](const auto &entry) { return isThere(entry.first); });
    }
  }

  /// Makes the training graphs add this output to a new variable, in place of putting it out.
  VariableOp accumulateOutput(StringRef name) {
    VariableOp total;
    for (GraphOp graph : graphsOf(module, GraphMode::Train)) {
      OutputOp output = graph.findOutput(name);
      if (!total) {
        total = VariableOp::create(ops, b.loc, VariableKind::Accumulator, ("neb." + name).str(),
                                   output.getValue().getType(),
                                   FlatSymbolRefAttr::get(route[placeOf(output).segment]), nullptr);
        total.setTotal(true);
        symbols.insert(total, Block::iterator(graph));
      }
      OpBuilder inGraph(output);
      setPlace(AccumulateOp::create(inGraph, b.loc, output.getValue(), total.getName()),
               placeOf(output));
      output.erase();
    }
    return total;
  }

  Values buildStage(Phase phase, const Twine &name, DeviceOp device, ValueRange operands,
                    function_ref<Values(ValueRange)> buildBody) {
    return neb::buildStage(b, phase, name + "." + device.getName(), device.getName(), operands,
                           buildBody)
        .getResults();
  }

  /// Sends `values` from `source` to every device, and returns them as each device has them.
  llvm::MapVector<DeviceOp, Values> spread(const Values &values, DeviceOp source) {
    llvm::MapVector<DeviceOp, Values> arrived, sendable;
    arrived[source] = sendable[source] = values;
    for (DeviceOp target : llvm::make_first_range(shares)) {
      auto path =
          llvm::map_to_vector(topology.findPath(topology.indexOf(source), topology.indexOf(target)),
                              [&](int index) { return topology.devices[index]; });
      for (auto [from, to] : llvm::zip(path, llvm::drop_begin(path))) {
        if (arrived.contains(to))
          continue;
        // Only a stage's results can be sent, so passing values on takes a stage.
        if (!sendable.contains(from))
          sendable[from] = buildStage(Phase::Norm, "relay." + source.getName(), from, arrived[from],
                                      [](ValueRange arguments) { return Values(arguments); });
        for (Value value : sendable[from])
          arrived[to].push_back(b.create<TransferOp>(value, from.getName(), to.getName(), true));
      }
    }
    return arrived;
  }

  Value readSum(ArrayRef<VariableOp> parts) {
    Value sum = b.read(parts.front());
    for (VariableOp part : parts.drop_front())
      sum = b.add(sum, b.read(part));
    return sum;
  }

  void clear(VariableOp accumulator) {
    RankedTensorType type = accumulator.getTensorType();
    b.create<WriteOp>(b.splat(type.getShape(), type.getElementType(), 0), accumulator.getName());
  }

  /// The squared norm of a device's gradients and, where it knows them, the targets, the scores and
  /// the loss.
  Values measure(const Share &share, bool knowsLoss) {
    Value squares = b.splat({}, ops.getF32Type(), 0);
    for (const auto &[weight, parts] : share) {
      Value gradient = readSum(parts);
      // Summing each row first keeps the rounding error of a long sum small.
      squares = b.add(squares, b.sumTo(b.sum(b.mul(gradient, gradient), -1), {}));
    }
    if (!knowsLoss)
      return {squares};
    Value count = b.read(targets), sum = b.read(lossSum);
    count = b.select(b.compare(Predicate::Gt, count, 0), count, 1);
    clear(targets);
    clear(lossSum);
    // A loss that is not finite spoils the norm, and so stops every device at the same step.
    Values totals = {b.add(squares, b.sub(sum, sum)), count};
    for (VariableOp score : llvm::make_second_range(scores)) {
      totals.push_back(b.div(b.read(score), count));
      clear(score);
    }
    totals.push_back(b.div(sum, count));
    return totals;
  }

  OptimizerOp optimizerOf(VariableOp weight) {
    for (OptimizerOp scoped : module.getOps<OptimizerOp>())
      if (scoped.getScope() == weight.getScope())
        return scoped;
    return optimizer;
  }

  /// As `Trainer` of `transformers` tells them: by their names, or by their layers.
  bool isBiasOrNorm(VariableOp weight) {
    StringRef name = weight.withoutScope(weight.getName());
    return name.contains("bias") || normWeights.contains(weight.getName()) ||
           (name.contains_insensitive("norm") && weight.getTensorType().getRank() == 1);
  }

  Values update(const Share &share, ValueRange arguments) {
    Value learningRate = arguments[0], limit = arguments[1], step = arguments[2];
    Value count = arguments[3], squares = arguments[4];
    for (Value more : arguments.drop_front(5))
      squares = b.add(squares, more);
    Value norm = b.div(b.unary(UnaryKind::Sqrt, squares), count);
    Value clipping = b.min(b.div(limit, b.add(norm, kClipEpsilon)), 1);
    Value factor = b.div(b.select(b.compare(Predicate::Gt, limit, 0), clipping, 1), count);

    DenseMap<Operation *, UpdateRule> rules;
    for (const auto &[weight, parts] : share) {
      OptimizerOp own = optimizerOf(weight);
      UpdateRule &rule = rules[own];
      if (double rate = own.getRateFactor(); !rule)
        rule = buildUpdateRule(b, symbols, own,
                               rate == 1 ? learningRate : b.mul(learningRate, rate), step);
      rule(weight, readSum(parts), factor, !own.getSparesNorms() || !isBiasOrNorm(weight));
      for (VariableOp part : parts)
        clear(part);
    }
    return {norm};
  }

  ModuleOp module;
  SymbolTable symbols;
  Topology topology;
  OptimizerOp optimizer;
  const Route &route;
  OpBuilder ops;
  Builder b;
  llvm::MapVector<DeviceOp, Share> shares;
  VariableOp lossSum, targets;
  SmallVector<std::pair<StringRef, VariableOp>> scores; ///< Each one's name and sum.
  DenseSet<StringRef> normWeights;
};

struct AddUpdate : impl::AddUpdatePassBase<AddUpdate> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    FailureOr<Route> route = readRoute(module);
    if (failed(route))
      return signalPassFailure();
    auto optimizer = findOp<OptimizerOp>(module);
    SmallVector<GraphOp> graphs = graphsOf(module, GraphMode::Train);
    auto hasLoss = [](GraphOp graph) {
      return graph.findOutput(kLossSumOutput) && graph.findOutput(kTargetsOutput);
    };
    if (!optimizer || graphs.empty() || !llvm::all_of(graphs, hasLoss)) {
      emitError(module.getLoc(), "an update needs an optimizer, and training graphs with a loss");
      return signalPassFailure();
    }
    UpdateBuilder(module, optimizer, *route).build();
  }
};

} // namespace
} // namespace neb
