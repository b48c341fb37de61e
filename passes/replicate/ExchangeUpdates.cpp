#include "passes/Passes.h"
#include "passes/Stages.h"
#include "passes/compress/Codecs.h"
#include "passes/replicate/SumOverSites.h"
#include "passes/replicate/SyncPlan.h"
#include "support/TensorNames.h"

#include "llvm/ADT/StringSet.h"

using namespace mlir;

namespace neb {
#define GEN_PASS_DEF_EXCHANGEUPDATESPASS
#include "passes/Passes.h.inc"

namespace {

/// One site's copy of a trained weight, or of one of the loss's two sums.
struct Copy {
  VariableOp weight, rounded;
  SmallVector<VariableOp> accumulators;
};

/// By stored name, and so in one order in all sites.
using Copies = std::map<StringRef, Copy>;

Copies findCopies(ModuleOp module, DeviceOp site) {
  llvm::StringSet<> devices;
  for (DeviceOp device : module.getOps<DeviceOp>())
    if (siteOf(device) == site.getName())
      devices.insert(device.getName());
  Copies copies;
  for (VariableOp variable : module.getOps<VariableOp>()) {
    if (!devices.contains(variable.getDevice().value_or("")))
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

/// Leaves in the accumulators what they would hold had this site run all the batch's rows.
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

/// Sites that take each step together show each other what they found of their rows, exactly.
void exchangeSurveys(ModuleOp module, SymbolTable &symbols) {
  auto tallies = llvm::filter_to_vector(graphsOf(module, GraphMode::Tally), [](GraphOp graph) {
    return graph.getSurvey() == SurveyKind::Step;
  });
  if (tallies.empty())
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
  buildSumOverSites(graph, symbols, terms, Codec(), /*feedsBack=*/false);
}

/// The graphs of one exchange between sites.
class ExchangeBuilder {
public:
  ExchangeBuilder(ExchangeOp request, ArrayRef<DeviceOp> sites, ArrayRef<Copies> copies)
      : request(request), module(request.getParentOp()), symbols(module), sites(sites),
        copies(copies), firstUpdate(graphsOf(module, GraphMode::Update)[0]) {}

  void build() {
    SmallVector<int64_t> sizes;
    for (const auto &[name, copy] : copies[0])
      if (VariableOp weight = copy.weight) {
        weights.push_back(name);
        sizes.push_back(weight.getTensorType().getNumElements());
      }
    plan = planSync(request, sizes, sites.size());
    if (request.getSyncEvery() == 1)
      return exchangeGradients();
    setAnchors();
    for (size_t fragment = 0; fragment < plan.fragments.size(); ++fragment)
      exchangeMoves(fragment);
  }

private:
  /// What a graph does to each of some weights of each site, in a stage on the weight's device.
  using Action = function_ref<void(Builder &, size_t site, VariableOp weight)>;

  GraphOp addGraph(const Twine &name, bool precedesUpdates) {
    OpBuilder ops(module.getContext());
    auto graph = GraphOp::create(ops, module.getLoc(), GraphMode::Update, name.str());
    symbols.insert(graph, precedesUpdates ? Block::iterator(firstUpdate) : module.getBody()->end());
    return graph;
  }

  void addStages(GraphOp graph, StringRef name, ArrayRef<StringRef> names, Action act) {
    auto ops = OpBuilder::atBlockEnd(graph.getBody());
    Builder b(ops, graph.getLoc());
    for (size_t site = 0; site < sites.size(); ++site) {
      llvm::MapVector<StringRef, SmallVector<VariableOp>> byDevice;
      for (StringRef key : names)
        if (VariableOp weight = copies[site].at(key).weight)
          byDevice[*weight.getDevice()].push_back(weight);
      for (const auto &[device, own] : byDevice)
        buildStage(b, Phase::Norm, name + "." + device, device, {}, [&](ValueRange) {
          for (VariableOp weight : own)
            act(b, site, weight);
          return Values();
        });
    }
  }

  /// Makes a graph for each phase of the codec, which sums the terms that `prepare` gives.
  void forEachPhase(const std::string &name, bool precedesUpdates,
                    function_ref<std::vector<std::vector<Term>>(GraphOp)> prepare) {
    GraphOp graph;
    // Once a codec has dropped something, a milder one after it must still deliver that.
    bool feedsBack = false;
    for (const auto &[step, codec] : plan.codecs) {
      if (graph)
        graph.setLastStep(step - 1);
      graph =
          addGraph(step == 0 ? name : name + ".from_step_" + std::to_string(step), precedesUpdates);
      graph.setFirstStep(step);
      feedsBack |= needsErrorFeedback(codec);
      buildSumOverSites(graph, symbols, prepare(graph), codec, feedsBack);
    }
  }

  void exchangeGradients() {
    exchangeSurveys(module, symbols);
    std::vector<std::vector<Term>> terms(sites.size());
    for (auto [own, ownTerms] : llvm::zip(copies, terms))
      for (const Copy &copy : llvm::make_second_range(own))
        ownTerms.push_back(exchangeGradient(copy));
    forEachPhase("exchange", /*precedesUpdates=*/true, [&](GraphOp) { return terms; });
  }

  void setAnchors() {
    GraphOp start = addGraph("anchor", /*precedesUpdates=*/true);
    start.setFirstStep(1);
    start.setLastStep(1);
    addStages(start, "anchor", weights, [&](Builder &b, size_t, VariableOp weight) {
      weight.setSharding(Sharding::Replicated);
      b.create<WriteOp>(b.read(weight), addState(symbols, weight, "anchor").getName());
    });
  }

  /// Of a batch's rows.
  double shareOf(size_t site) {
    double own = 0, all = 0;
    for (DataSetOp data : module.getOps<DataSetOp>()) {
      all += data.getBatchSize();
      own += data.getOwner() == DeviceOp(sites[site]).getName() ? data.getBatchSize() : 0;
    }
    return all > 0 ? own / all : 1.0 / sites.size();
  }

  /// How far the weight has moved from its anchor, times its site's share.
  Value buildMove(Builder &b, size_t site, VariableOp weight) {
    return b.mul(b.sub(b.read(addState(symbols, weight, "anchor")), b.read(weight)), shareOf(site));
  }

  /// Holds the move that is under way, and zeros at other times.
  VariableOp inFlight(VariableOp weight) {
    VariableOp state = addState(symbols, weight, "in_flight");
    state.setDispensable(true);
    return state;
  }

  void exchangeMoves(size_t fragment) {
    int64_t period = request.getSyncEvery(), count = plan.fragments.size();
    std::string name = count == 1 ? "exchange" : "exchange." + std::to_string(fragment);
    auto names =
        llvm::map_to_vector(plan.fragments[fragment], [&](size_t i) { return weights[i]; });
    auto schedule = [&](GraphOp graph) {
      graph.setPeriod(period);
      graph.setOffset(period * (fragment + 1) / count % period);
      return graph;
    };
    if (plan.delay > 0)
      addStages(schedule(addGraph(name + ".start", /*precedesUpdates=*/false)), "note", names,
                [&](Builder &b, size_t site, VariableOp weight) {
                  b.create<WriteOp>(buildMove(b, site, weight), inFlight(weight).getName());
                });
    forEachPhase(name, /*precedesUpdates=*/false, [&](GraphOp graph) {
      schedule(graph).setDelay(plan.delay);
      std::vector<std::vector<Term>> terms(sites.size());
      for (size_t site = 0; site < sites.size(); ++site)
        for (StringRef key : names) {
          Copy copy = copies[site].at(key);
          auto give = [this, site, weight = copy.weight](Builder &b) {
            return plan.delay > 0 ? b.read(inFlight(weight)) : buildMove(b, site, weight);
          };
          terms[site].push_back(
              {copy.weight, give, std::bind_front(&ExchangeBuilder::takeOuterStep, this, copy)});
        }
      return terms;
    });
  }

  /// The share of a batch's rows that the sites have which are not away.
  Value buildPresentShare(Builder &b) {
    Value share = b.splat({}, b.ops.getF32Type(), 1);
    for (auto [index, site] : llvm::enumerate(sites))
      share = b.sub(share, b.mul(takeSetting(b, Twine(kIsAwayPrefix) + DeviceOp(site).getName()),
                                 shareOf(index)));
    return share;
  }

  /// `torch.optim.SGD` with `nesterov=True`, on the anchor, with `change` as its gradient.
  void takeOuterStep(Copy copy, Builder &b, Value change) {
    if (request.getSitesMayLeave())
      change = b.div(change, buildPresentShare(b));
    double decay = request.getOuterMomentum(), rate = request.getOuterLearningRate();
    VariableOp weight = copy.weight, anchor = addState(symbols, weight, "anchor");
    // A run that goes on from its last step, or from another plan, has merges that nothing started.
    Value isEmpty =
        plan.delay > 0 ? b.compare(Predicate::Eq, b.sumTo(b.mul(change, change), {}), 0) : Value();
    auto unlessEmpty = [&](Value value, VariableOp kept) {
      return isEmpty ? b.select(isEmpty, b.read(kept), value) : value;
    };
    if (decay > 0) {
      VariableOp momentum = addState(symbols, weight, "outer_momentum");
      Value velocity = b.add(b.mul(b.read(momentum), decay), change);
      b.create<WriteOp>(unlessEmpty(velocity, momentum), momentum.getName());
      change = b.add(change, b.mul(velocity, decay));
    }
    Value synced = unlessEmpty(b.sub(b.read(anchor), b.mul(change, rate)), anchor);
    b.create<WriteOp>(synced, anchor.getName());
    // As in Streaming DiLoCo, a site keeps half of where it has got to meanwhile.
    if (plan.delay > 0) {
      synced = b.select(b.compare(Predicate::Gt, takeSetting(b, kIsLastStepInput), 0), synced,
                        unlessEmpty(b.mul(b.add(synced, b.read(weight)), 0.5), weight));
      b.create<WriteOp>(b.splatLike(synced, 0), inFlight(weight).getName());
    }
    b.create<WriteOp>(synced, weight.getName());
    if (copy.rounded)
      b.create<WriteOp>(b.convert(synced, copy.rounded.getTensorType().getElementType()),
                        copy.rounded.getName());
  }

  ExchangeOp request;
  ModuleOp module;
  SymbolTable symbols;
  ArrayRef<DeviceOp> sites;
  ArrayRef<Copies> copies;
  GraphOp firstUpdate;
  SmallVector<StringRef> weights; ///< Their stored names.
  SyncPlan plan;
};

struct ExchangeUpdates : impl::ExchangeUpdatesPassBase<ExchangeUpdates> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    auto request = findOp<ExchangeOp>(module);
    if (!request)
      return markAllAnalysesPreserved();
    auto sites = llvm::filter_to_vector(module.getOps<DeviceOp>(), [](DeviceOp device) {
      return siteOf(device) == device.getName();
    });
    auto copies = llvm::map_to_vector(sites, std::bind_front(findCopies, module));
    auto isAlike = [&](const Copies &other) {
      return llvm::equal(llvm::make_first_range(other), llvm::make_first_range(copies[0]));
    };
    if (graphsOf(module, GraphMode::Update).empty() || !llvm::all_of(copies, isAlike)) {
      emitError(module.getLoc(), "to exchange updates, all clouds must train the same weights");
      return signalPassFailure();
    }
    ExchangeBuilder(request, sites, copies).build();
  }
};

} // namespace
} // namespace neb
