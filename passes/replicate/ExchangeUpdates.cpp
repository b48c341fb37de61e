#include "passes/Passes.h"
#include "passes/Stages.h"
#include "passes/compress/Codecs.h"
#include "passes/replicate/SumOverClouds.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_EXCHANGEUPDATESPASS
#include "passes/Passes.h.inc"

namespace {

/// One cloud's copy of a trained weight, or of one of the loss's two sums.
struct Copy {
  VariableOp weight, rounded;
  SmallVector<VariableOp> accumulators;
};

/// By stored name, and so in one order in all clouds.
using Copies = std::map<StringRef, Copy>;

Copies findCopies(ModuleOp module, const SymbolTable &symbols, DeviceOp cloud) {
  Copies copies;
  for (VariableOp variable : module.getOps<VariableOp>()) {
    if (!variable.getDevice() ||
        symbols.lookup<DeviceOp>(*variable.getDevice()).getCloudName() != cloud.getName())
      continue;
    StringRef name = variable.getOf().value_or(variable.getKey());
    if (variable.getKind() == VariableKind::Weight)
      copies[name].weight = variable;
    else if (variable.getKind() == VariableKind::State && variable.holdsParameter())
      copies[name].rounded = variable;
    else if (variable.getKind() == VariableKind::Accumulator &&
             (variable.getOf() || variable.getTotal()))
      copies[name].accumulators.push_back(variable);
  }
  std::erase_if(copies, [](const auto &entry) { return entry.second.accumulators.empty(); });
  return copies;
}

/// A term is compressed once for all links, so they take the codec that sends least.
std::map<int64_t, Codec> settleCodecsByStep(ModuleOp module) {
  auto links =
      llvm::filter_to_vector(module.getOps<LinkOp>(), [](LinkOp link) { return !link.isInner(); });
  std::map<int64_t, Codec> codecs{{0, {}}};
  for (int64_t step : phaseStepsOf(module))
    codecs[step];
  for (auto &[step, least] : codecs)
    for (LinkOp link : links)
      if (Codec codec = codecOf(link, Phase::WeightGradient, step);
          estimateRatio(codec) < estimateRatio(least) || least.isNone())
        least = codec;
  for (LinkOp link : links)
    settleCodecs(link, [&](Phase phase, int64_t step) {
      return phase == Phase::Forward ? Codec() : codecs[step];
    });
  return codecs;
}

/// Leaves in the accumulators what they would hold had this cloud run all the batch's rows.
Term exchangeGradient(const Copy &copy) {
  auto give = [&](Builder &b) {
    Value sum;
    for (VariableOp part : copy.accumulators)
      sum = sum ? b.add(sum, b.read(part)) : b.read(part);
    return sum;
  };
  auto take = [&](Builder &b, Value sum) {
    for (VariableOp part : copy.accumulators)
      b.create<WriteOp>(part == copy.accumulators[0] ? sum : b.splatLike(sum, 0), part.getName());
  };
  return {copy.accumulators[0], give, take};
}

/// Clouds that take each step together show each other what they found of their rows, exactly.
void exchangeSurveys(ModuleOp module, SymbolTable &symbols, ArrayRef<DeviceOp> clouds,
                     int64_t period) {
  auto tallies = llvm::filter_to_vector(graphsOf(module, GraphMode::Tally), [](GraphOp graph) {
    return graph.getSurvey() == SurveyKind::Step;
  });
  if (period > 1 || tallies.empty())
    return;
  std::vector<std::vector<Term>> terms;
  for (GraphOp tally : tallies) {
    std::vector<Term> &own = terms.emplace_back();
    tally.walk([&](ReadOp read) {
      auto found = symbols.lookup<VariableOp>(read.getVariable());
      own.push_back(
          {found, [=](Builder &b) { return b.read(found); },
           [=](Builder &b, Value sum) mutable { b.create<WriteOp>(sum, found.getName()); }});
    });
  }
  OpBuilder ops(module.getContext());
  auto graph = GraphOp::create(ops, module.getLoc(), GraphMode::Tally, "exchange.survey");
  graph.setSurvey(SurveyKind::Step);
  symbols.insert(graph, Block::iterator(tallies[0]));
  buildSumOverClouds(graph, symbols, clouds, terms, Codec(), /*feedsBack=*/false);
}

class ExchangeUpdates : public impl::ExchangeUpdatesPassBase<ExchangeUpdates> {
public:
  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (request = findOp<ExchangeOp>(module); !request)
      return markAllAnalysesPreserved();
    SymbolTable symbols(module);
    auto clouds = llvm::filter_to_vector(module.getOps<DeviceOp>(),
                                         [](DeviceOp device) { return !device.getCloud(); });
    auto copies = llvm::map_to_vector(
        clouds, [&](DeviceOp cloud) { return findCopies(module, symbols, cloud); });
    SmallVector<GraphOp> updates = graphsOf(module, GraphMode::Update);
    auto isAlike = [&](const Copies &other) {
      return llvm::equal(llvm::make_first_range(other), llvm::make_first_range(copies[0]));
    };
    if (updates.empty() || !llvm::all_of(copies, isAlike)) {
      emitError(module.getLoc(), "to exchange updates, all clouds must train the same weights");
      return signalPassFailure();
    }

    OpBuilder ops(&getContext());
    auto addGraph = [&](const Twine &name, bool precedesUpdates) {
      auto graph = GraphOp::create(ops, module.getLoc(), GraphMode::Update, name.str());
      symbols.insert(graph,
                     precedesUpdates ? Block::iterator(updates[0]) : module.getBody()->end());
      return graph;
    };
    int64_t period = request.getSyncEvery();
    std::vector<std::vector<Term>> terms(clouds.size());
    if (period > 1) {
      GraphOp start = addGraph("anchor", /*precedesUpdates=*/true);
      start.setFirstStep(1);
      start.setLastStep(1);
      for (auto [cloud, own, ownTerms] : llvm::zip(clouds, copies, terms))
        ownTerms = prepareOuterStep(start, symbols, batchShareOf(cloud, clouds.size()), own);
    } else {
      for (auto [own, ownTerms] : llvm::zip(copies, terms))
        for (const Copy &copy : llvm::make_second_range(own))
          ownTerms.push_back(exchangeGradient(copy));
    }

    exchangeSurveys(module, symbols, clouds, period);

    GraphOp graph;
    // Once a codec has dropped something, a milder one after it must still deliver that.
    bool feedsBack = false;
    for (const auto &[step, codec] : settleCodecsByStep(module)) {
      if (graph)
        graph.setLastStep(step - 1);
      graph = addGraph(step == 0 ? "exchange" : "exchange.from_step_" + std::to_string(step),
                       period == 1);
      graph.setFirstStep(step);
      graph.setPeriod(period > 1 ? period : 0);
      feedsBack |= needsErrorFeedback(codec);
      buildSumOverClouds(graph, symbols, clouds, terms, codec, feedsBack);
    }
  }

private:
  double batchShareOf(DeviceOp cloud, size_t cloudCount) {
    double own = 0, all = 0;
    for (DataSetOp data : getOperation().getOps<DataSetOp>()) {
      all += data.getBatchSize();
      own += data.getOwner() == cloud.getName() ? data.getBatchSize() : 0;
    }
    return all > 0 ? own / all : 1.0 / cloudCount;
  }

  /// Gives each weight an anchor, which `start` sets, and returns the terms of the outer step.
  std::vector<Term> prepareOuterStep(GraphOp start, SymbolTable &symbols, double share,
                                     const Copies &copies) {
    std::vector<Term> terms;
    llvm::StringMap<StageOp> stages;
    for (const Copy &copy : llvm::make_second_range(copies)) {
      VariableOp weight = copy.weight;
      if (!weight)
        continue;
      auto ops = OpBuilder::atBlockEnd(start.getBody());
      Builder b(ops, start.getLoc());
      StringRef device = *weight.getDevice();
      StageOp &stage = stages[device];
      if (!stage)
        stage = buildStage(b, Phase::Norm, "anchor." + device, device, {},
                           [](ValueRange) { return Values(); });
      weight.setSharding(Sharding::Replicated);
      VariableOp anchor = addState(symbols, weight, "anchor");
      ops.setInsertionPoint(stage.getBody()->getTerminator());
      b.create<WriteOp>(b.read(weight), anchor.getName());

      VariableOp momentum =
          request.getOuterMomentum() > 0 ? addState(symbols, weight, "outer_momentum") : nullptr;
      terms.push_back(
          {weight,
           [=](Builder &at) { return at.mul(at.sub(at.read(anchor), at.read(weight)), share); },
           std::bind_front(&ExchangeUpdates::takeOuterStep, this, copy, anchor, momentum)});
    }
    return terms;
  }

  /// `torch.optim.SGD` with `nesterov=True`, on the anchor, with `change` as its gradient.
  void takeOuterStep(Copy copy, VariableOp anchor, VariableOp momentum, Builder &b, Value change) {
    double decay = request.getOuterMomentum(), rate = request.getOuterLearningRate();
    if (momentum) {
      Value velocity = b.add(b.mul(b.read(momentum), decay), change);
      b.create<WriteOp>(velocity, momentum.getName());
      change = b.add(change, b.mul(velocity, decay));
    }
    Value synced = b.sub(b.read(anchor), b.mul(change, rate));
    b.create<WriteOp>(synced, anchor.getName());
    b.create<WriteOp>(synced, copy.weight.getName());
    if (copy.rounded)
      b.create<WriteOp>(b.convert(synced, copy.rounded.getTensorType().getElementType()),
                        copy.rounded.getName());
  }

  ExchangeOp request;
};

} // namespace
} // namespace neb
