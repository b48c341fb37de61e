#include "passes/Passes.h"
#include "passes/compress/Codecs.h"
#include "passes/precision/Attributes.h"
#include "passes/replicate/Passes.h"
#include "passes/replicate/SumOverClouds.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_EXCHANGEUPDATESPASS
#include "passes/replicate/Passes.h.inc"

namespace {

/// One cloud's copy of a trained weight, or of one of the loss's two sums.
struct Copy {
  VariableOp weight, rounded;
  SmallVector<VariableOp> accumulators;
};

/// By stored name, and so in one order in all clouds.
using Copies = std::map<StringRef, Copy>;

Copies findCopies(ModuleOp module, const SymbolTable &symbols, CloudOp site) {
  Copies copies;
  for (VariableOp variable : module.getOps<VariableOp>()) {
    if (!variable.getCloud() ||
        symbols.lookup<CloudOp>(*variable.getCloud()).getSiteName() != site.getName())
      continue;
    StringRef name = variable.getOf().value_or(storedNameOf(variable)), total = name;
    bool isTotal =
        total.consume_front("neb.") && (total == kLossSumOutput || total == kTargetsOutput);
    if (variable.getKind() == VariableKind::Weight)
      copies[name].weight = variable;
    else if (variable.getKind() == VariableKind::State && variable->hasAttr(kRoundedAttr))
      copies[name].rounded = variable;
    else if (variable.getKind() == VariableKind::Accumulator && (variable.getOf() || isTotal))
      copies[name].accumulators.push_back(variable);
  }
  std::erase_if(copies, [](const auto &entry) { return entry.second.accumulators.empty(); });
  return copies;
}

/// A term is compressed once for all links, so they take the codec that sends least.
Codec settleCodec(ModuleOp module) {
  auto links = llvm::filter_to_vector(
      module.getOps<LinkOp>(), [](LinkOp link) { return link.getFirst() != link.getSecond(); });
  Codec least;
  for (LinkOp link : links)
    if (Codec codec = codecOf(link, Phase::WeightGradient);
        estimateRatio(codec) < estimateRatio(least) || least.isNone())
      least = codec;
  for (LinkOp link : links)
    link.setBackward(least.str());
  return least;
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

class ExchangeUpdates : public impl::ExchangeUpdatesPassBase<ExchangeUpdates> {
public:
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    SymbolTable symbols(module);
    auto sites = llvm::filter_to_vector(module.getOps<CloudOp>(),
                                        [](CloudOp cloud) { return !cloud.getSite(); });
    auto copies =
        llvm::map_to_vector(sites, [&](CloudOp site) { return findCopies(module, symbols, site); });
    SmallVector<GraphOp> updates = graphsOf(module, GraphMode::Update);
    auto isAlike = [&](const Copies &other) {
      return llvm::equal(llvm::make_first_range(other), llvm::make_first_range(copies[0]));
    };
    if (updates.empty() || !llvm::all_of(copies, isAlike)) {
      emitError(module.getLoc(), "to exchange updates, all clouds must train the same weights");
      return signalPassFailure();
    }

    OpBuilder ops(&getContext());
    auto addGraph = [&](StringRef name, Block::iterator place) {
      auto graph = GraphOp::create(ops, module.getLoc(), GraphMode::Update, name);
      symbols.insert(graph, place);
      return graph;
    };
    std::vector<std::vector<Term>> terms(sites.size());
    GraphOp graph = addGraph(syncEvery > 1 ? "anchor" : "exchange", Block::iterator(updates[0]));
    if (syncEvery > 1) {
      graph.setFirstStep(1);
      for (auto [site, own, ownTerms] : llvm::zip(sites, copies, terms))
        ownTerms = prepareOuterStep(graph, symbols, site, own, sites.size());
      graph = addGraph("exchange", module.getBody()->end());
      graph->setDiscardableAttr(kPeriodAttr, ops.getI64IntegerAttr(syncEvery));
    } else {
      for (auto [own, ownTerms] : llvm::zip(copies, terms))
        for (const Copy &copy : llvm::make_second_range(own))
          ownTerms.push_back(exchangeGradient(copy));
    }
    buildSumOverClouds(graph, symbols, sites, terms, settleCodec(module));
  }

private:
  /// Gives each weight an anchor, which `start` sets, and returns the terms of the outer step.
  std::vector<Term> prepareOuterStep(GraphOp start, SymbolTable &symbols, CloudOp site,
                                     const Copies &copies, size_t siteCount) {
    auto given = site->getAttrOfType<FloatAttr>(kBatchShareAttr);
    double share = given ? given.getValueAsDouble() : 1.0 / siteCount;
    std::vector<Term> terms;
    llvm::StringMap<StageOp> stages;
    for (const Copy &copy : llvm::make_second_range(copies)) {
      VariableOp weight = copy.weight;
      if (!weight)
        continue;
      auto ops = OpBuilder::atBlockEnd(start.getBody());
      Builder b(ops, start.getLoc());
      StringRef device = *weight.getCloud();
      StageOp &stage = stages[device];
      if (!stage) {
        stage = b.create<StageOp>(TypeRange(), Phase::Norm, ("anchor." + device).str(), device,
                                  ValueRange());
        StageOp::ensureTerminator(stage.getRegion(), ops, b.loc);
      }
      VariableOp anchor = addState(symbols, weight, "anchor");
      ops.setInsertionPoint(stage.getBody()->getTerminator());
      b.create<WriteOp>(b.read(weight), anchor.getName());

      VariableOp momentum =
          outerMomentum > 0 ? addState(symbols, weight, "outer_momentum") : nullptr;
      terms.push_back(
          {weight,
           [=](Builder &at) { return at.mul(at.sub(at.read(anchor), at.read(weight)), share); },
           std::bind_front(&ExchangeUpdates::takeOuterStep, this, copy, anchor, momentum)});
    }
    return terms;
  }

  /// `torch.optim.SGD` with `nesterov=True`, on the anchor, with `change` as its gradient.
  void takeOuterStep(Copy copy, VariableOp anchor, VariableOp momentum, Builder &b, Value change) {
    double decay = outerMomentum, rate = outerLearningRate;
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
};

} // namespace
} // namespace neb
